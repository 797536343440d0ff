"""The `specjax convert` command. The conversion itself is in the package `specjax_convert`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli.options import Json
from specjax.errors import InputError

FORMAT_VERSION = 1
_DRAFTERS = "The mean accepted length is {accepted_length:.2f}; the source's is {source_accepted_length:.2f}."
_TARGETS = "At {positions} positions, the top token agrees in {top1_agreement:.1%}; the KL is {kl:.2g} nats."


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A target or a drafter: a Hugging Face id or a folder.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    to: Annotated[str, typer.Option(help="specjax; or back out: hf, speculators or zlab.")] = "specjax",
    dtype: Annotated[
        str, typer.Option(help="The matrices' dtype: bfloat16, float16, float32, or auto to keep it.")
    ] = "auto",
    quantize: Annotated[
        str | None, typer.Option("--quantize", "--quantization", "-q", help="int8, int4, fp8 or mxfp4.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of SOURCE.")] = None,
    target: Annotated[
        str | None, typer.Option(help="A drafter's target, if not the one that it names.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Then run both on sample prompts, and compare.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the source and show what would be written.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a checkpoint at OUT.")] = False,
    as_json: Json = False,
) -> None:
    """Write SOURCE as a self-contained Orbax checkpoint, or back out. The same command resumes."""
    from specjax_convert.settings import ConvertConfig

    settings = ConvertConfig.of(
        source=source,
        out=out,
        to=to,
        dtype=dtype,
        quantize=quantize,
        revision=revision,
        target=target,
        force=force,
    )

    from specjax.checkpoint import Checkpoint
    from specjax.drafters import detect_method
    from specjax.drafters.formats.reading import declared_target
    from specjax.engine.startup.memory import describe_size
    from specjax_convert import run

    if verify and detect_method(files := Checkpoint.open(source, revision)):
        target = target or declared_target(files.config)
        if target is None:
            raise InputError(
                f"--verify runs {source} with its target, which it does not name. Give --target."
            )
    result: dict[str, Any] = {"format_version": FORMAT_VERSION, **run.convert(settings, dry_run)}
    sizes = ", ".join(f"{describe_size(size)} of {kind}" for kind, size in result["bytes"].items())
    lines = [f"{'Would write' if dry_run else 'Wrote'} {result['kind']} to {result['out']}: {sizes}."]
    if verify and not dry_run:
        from specjax_convert.verify import compare_drafters, compare_targets

        result["verification"] = found = (
            compare_drafters(settings, target) if target else compare_targets(settings)
        )
        result["passed"] = math.isfinite(found.get("kl", 0)) and (
            bool(quantize) or dtype != "auto" or found.get("kl", 0) < 1e-2
        )
        lines.append((_DRAFTERS if target else _TARGETS).format(**found))
    print(json.dumps(result) if as_json else "\n".join(lines))
    if not result.get("passed", True):
        raise typer.Exit(1)
