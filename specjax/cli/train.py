"""The `specjax train` command. Its flags fill a `TrainingConfig`, which checks their values."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.bench.datasets import load_prompts
from specjax.cli.options import Flag, Json, Model, Raw, TemplateOptions, flags_of, json_object, with_flags
from specjax.config import TrainingConfig
from specjax.errors import InputError

_OWN_PARAMETERS = "model", "method", "out", "raw", "chat_template_kwargs"
_FLAGS = flags_of(TrainingConfig, without=_OWN_PARAMETERS)
_FLAGS |= {name: Flag(Path, _FLAGS[name].help) for name in ("work", "traffic")}
_FLAGS["taps"] = Flag(str, _FLAGS["taps"].help)  # One value with commas, not a repeated flag.


@with_flags(_FLAGS)
def train(
    context: typer.Context,
    model: Model,
    method: Annotated[str, typer.Option(help="eagle3, dflash, dflash2, dspark or mtp.")],
    out: Annotated[Path, typer.Option(help="The folder for the drafter.")],
    prompts: Annotated[
        list[str] | None,
        typer.Option(help="A file of prompts. Several are read in rotation, repeats included."),
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The field that holds the prompt, if it is unusual.")
    ] = None,
    raw: Raw = False,
    template_options: TemplateOptions = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Train a drafter for MODEL on its own answers. Run the same command again to resume."""
    given = {name: value for name, value in flags.items() if value is not None}
    given["drafter_config"] = json_object("--drafter-config", given.get("drafter_config"))
    given["chat_template_kwargs"] = json_object("--chat-template-kwargs", template_options)
    if "taps" in given:
        given["taps"] = re.findall(r"[^\s,\[\]]+", given["taps"])
    settings = TrainingConfig.of(model=model, method=method.lower(), out=out, raw=raw, **given)
    if not (prompts := prompts or []) and settings.traffic is None:
        raise InputError("There is nothing to train on. Give --prompts, or a learn_dir as --traffic.")
    for name in prompts:
        if not Path(name).expanduser().is_file():  # A dataset's name would load its test split.
            raise InputError(
                f"--prompts {name} is not a file. Give a JSONL, JSON, CSV, Parquet or text file."
            )
    sources = [(name, load_prompts(name, prompt_column, raw)) for name in prompts]

    from specjax.training import run

    result = run.train(
        settings, sources, ["specjax", *context.obj], lambda line: print(line, file=sys.stderr, flush=True)
    )
    print(json.dumps(result) if as_json else result["out"])
