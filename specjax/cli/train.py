"""The `specjax train` command. Its flags fill a `TrainingConfig`, which checks their values."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.bench.datasets import load_prompts
from specjax.cli.options import Flag, Json, Model, Raw, TemplateOptions, json_object, whole_size, with_flags
from specjax.config import TrainingConfig
from specjax.errors import InputError

_FLAGS = {
    "work": Flag(Path, "The folder for answers and checkpoints, which runs may share. Default: OUT/work."),
    "format": Flag(str, "speculators, or zlab for a DFlash drafter."),
    "slim": Flag(bool, "Leave out the tensors that are borrowed from the target."),
    "revision": Flag(str, "A branch, tag or commit of the target."),
    "seed": Flag(int, "The seed of the answers, the first weights and the batches."),
    "answers": Flag(int, "How many answers to generate; short files start over. Default: one a prompt."),
    "taps": Flag(str, "The target layers whose input the drafter reads, such as 2,18,33."),
    "quantization": Flag(str, "The target's format while it answers: int8 or mxfp4.", ("-q",)),
    "max_tokens": Flag(int, "The longest answer. Default: 1024."),
    "max_model_len": Flag(int, "Prompt plus answer. Default: 2048.", parser=whole_size),
    "max_num_seqs": Flag(int, "Answers generated at once. Default: 48."),
    "temperature": Flag(float, "The temperature of the answers. Default: 0.7."),
    "spec_tokens": Flag(int, "The N to train for. Default: the method's."),
    "draft_vocab_size": Flag(
        int, "The commonest tokens, which alone can be drafted. Default: 32000; for mtp, all."
    ),
    "drafter_config": Flag(str, 'JSON that changes the shape, such as {"num_hidden_layers": 2}.'),
    "init": Flag(str, "A drafter whose weights to start from, where they fit."),
    "steps": Flag(int, "The number of optimiser steps. Default: 2000."),
    "batch_size": Flag(
        int, "Rows of packed answers in a step, over all devices. Default: 4, or one a device."
    ),
    "anchors": Flag(int, "Places to draft from in each row. Default: 256."),
    "optimizer": Flag(str, "muon or adamw."),
    "learning_rate": Flag(float, "The peak rate. Default: 0.012 for muon, 6e-4 for adamw."),
    "hard_labels": Flag(bool, "Learn the answer's tokens, not the target's distribution."),
    "report_every": Flag(int, "Steps between held-out reports and checkpoints. Default: 200."),
    "coordinator": Flag(str, "HOST:PORT of process 0, to train across hosts."),
    "num_processes": Flag(int, "How many processes take part."),
    "process_id": Flag(int, "The number of this process, from 0."),
}


@with_flags(_FLAGS)
def train(
    context: typer.Context,
    model: Model,
    method: Annotated[str, typer.Option(help="eagle3, dflash, dspark or mtp.")],
    prompts: Annotated[
        list[str],
        typer.Option(help="A file of prompts. Several are read in rotation, repeats included."),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the drafter.")],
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
    for name in prompts:
        if not Path(name).expanduser().is_file():  # A dataset's name would load its test split.
            raise InputError(
                f"--prompts {name} is not a file. Give a JSONL, JSON, CSV, Parquet or text file."
            )
    sources = [(name, load_prompts(name, prompt_column, raw)) for name in prompts]

    from specjax import training

    result = training.train(
        settings, sources, ["specjax", *context.obj], lambda line: print(line, file=sys.stderr, flush=True)
    )
    print(json.dumps(result) if as_json else result["out"])
