"""The `specjax learned` command, which lists the versions of a drafter that learns, and goes back to one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli.options import Json
from specjax.errors import InputError

FORMAT_VERSION = 1


def learned(
    learn_dir: Annotated[Path, typer.Argument(help="The learn_dir of --speculative-config.")],
    use: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help='Serve this version, or the "original", and pause learning.'),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on learning from the served version.")] = False,
    as_json: Json = False,
) -> None:
    """List the drafters in LEARN_DIR, or choose one. A running server follows within seconds."""
    if use is not None and use.lower() != "original" and not use.isdecimal():
        raise InputError(f'--use takes the number of a version, or "original", not {use!r}.')

    from specjax.learning.folder import ORIGINAL, LearnFolder
    from specjax.training import traffic

    folder = LearnFolder(learn_dir)
    settings = traffic.read_settings(folder.path)
    if use is not None:
        folder.choose(int(use) if use.isdecimal() else ORIGINAL)
    if resume:
        folder.resume()
    state, kept = folder.state(), folder.versions()
    versions: list[dict[str, Any]] = [{"version": ORIGINAL, "path": settings["drafter"]}]
    for swap in state.swaps:
        path = str(folder.drafter(swap.version)) if swap.version in kept else None
        versions.append(swap.model_dump(mode="json") | {"path": path})
    answers, held_out = (
        traffic.count_answers(traffic.list_shards(folder.path / part))
        for part in (traffic.TRAINING, traffic.HELD_OUT)
    )
    if as_json:
        counts = {"answers": answers, "held_out": held_out, "versions": versions}
        served = {"target": settings["target"], "version": state.version, "paused": state.paused}
        return print(json.dumps({"format_version": FORMAT_VERSION, **served, **counts}))
    print(f"{answers} answers of {settings['target']} to train on, and {held_out} held out.")
    for each in versions:
        print(f"{'*' if each['version'] == state.version else ' '} {each['version']}: {_describe(each)}")
    print("The version with * is served." + " Learning is paused until --resume." * state.paused)


def _describe(version: dict[str, Any]) -> str:
    if "based_on" not in version:
        return f"the original, {version['path']}"
    lengths = "accepted length {accepted_length_before:.2f} to {accepted_length_after:.2f}".format(**version)
    return f"from {version['based_on']} at {version['time']}, {lengths}, {version['path'] or 'deleted'}"
