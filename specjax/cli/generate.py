"""The `specjax generate` command, which answers one prompt."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import time
from typing import Annotated, Any

import typer

from specjax.cli.options import (
    Json,
    Model,
    Raw,
    TemplateOptions,
    json_object,
    split_flags,
    with_settings,
    without_learning,
)
from specjax.config import EngineConfig
from specjax.errors import InputError
from specjax.importing import without_collections
from specjax.outputs import Completion, Delta, RequestOutput, SpeculationStats

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Printer:
    """A callback that streams the first sample to stdout, and records when each delta arrived."""

    def __init__(self, silent: bool, color: bool) -> None:
        self._silent, self._color = silent, color
        # Whether to print the reasoning and the content, for a format whose headers would show in the text.
        self.in_parts, self._is_thinking = False, False
        self.arrivals: list[tuple[float, int]] = []

    def __call__(self, delta: Delta) -> None:
        self.arrivals.append((time.perf_counter(), len(delta.token_ids)))
        if self._silent or delta.index:
            return
        if self.in_parts:
            self._is_thinking |= bool(delta.reasoning)
            gap = "\n\n" * (self._is_thinking and bool(delta.content))
            self._is_thinking &= not delta.content
            print(printable(delta.reasoning + gap + delta.content), end="", flush=True)
            return
        text = printable(delta.text)
        for start, end in reversed(delta.draft_spans if self._color else []):
            text = text[:start] + typer.style(text[start:end], fg="green") + text[end:]
        print(text, end="", flush=True)

    def whole(self, done: Completion) -> str:
        """The text to print for a sample that was not streamed."""
        parts = (done.reasoning, done.content) if self.in_parts else (done.text,)
        return printable("\n\n".join(filter(None, parts)))


def printable(text: str) -> str:
    """Replace control characters if stdout is a terminal, so that a model's output cannot command it."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text) if sys.stdout.isatty() else text


@with_settings()
def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. If absent or -, stdin is read.")
    ] = None,
    raw: Raw = False,
    template_options: TemplateOptions = None,
    color: Annotated[
        bool | None,
        typer.Option("--color/--no-color", help="Show accepted drafts in green. Default: on a terminal."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time the prompt with and without the drafter.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Answer a prompt. The text streams to stdout, and the statistics go to stderr."""
    settings, sampling = split_flags(flags)
    config = without_learning(EngineConfig(model=model, **settings, enable_prefix_caching=not compare))
    template = json_object("--chat-template-kwargs", template_options)
    if prompt is None and sys.stdin.isatty():
        raise InputError("There is no prompt. Give it after the model, or on stdin.")
    text = sys.stdin.read().removeprefix("\ufeff") if prompt in (None, "-") else prompt
    if not text:
        raise InputError("The prompt is empty. Give some text.")
    if compare and sampling.get("n", 1) > 1:
        raise InputError("--compare times a single sample. Remove -n.")

    with without_collections():
        from specjax.bench import measure
        from specjax.engine import Engine, encode_prompt, load_model, resolve_target
        from specjax.replies.harmony.parser import HarmonyConfig

    config = resolve_target(config)
    if compare and config.speculative_config is None:
        raise InputError("--compare needs a drafter. Give --speculative-config.")
    loaded = load_model(config, engines=1 + compare)
    engine = Engine(loaded)
    params = loaded.sampling_params({"seed": int.from_bytes(os.urandom(4)), **sampling})
    encoded = encode_prompt(loaded.tokenizer, text, template, as_chat=not raw)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    printer = Printer(as_json, color)
    request = engine.prepare(encoded.token_ids, params, printer)
    request.prompt_text = encoded.text
    printer.in_parts = isinstance(request.parser_config, HarmonyConfig) and not raw
    engine.submit(request)
    while not request.finished:
        engine.step()
    request.check()
    result = request.result()
    if not as_json:
        print(
            *(f"\n\n--- sample {done.index + 1} ---\n{printer.whole(done)}" for done in result.outputs[1:]),
            sep="",
        )
        print(_summary(result, printer), file=sys.stderr)

    level = None
    if compare:
        plain = Engine(loaded.without_drafter())
        warm_up = params.model_copy(update={"max_tokens": 2, "min_tokens": 0})
        measure.run_jobs(plain, [(request.prompt, warm_up)])
        programs, compiled = engine.runner.programs, 0
        # Automatic N may compile another program midway, so repeat until a timing has no compilation in it.
        while compiled < programs.num_compiled:
            compiled = programs.num_compiled
            level = measure.compare([plain, engine], [(request.prompt, params)], concurrency=1, repeats=1)
    if as_json:
        report = dataclasses.asdict(result)
        report |= {"comparison": level and dataclasses.asdict(level)}
        for entry, done in zip(report["outputs"], result.outputs, strict=True):
            entry["stats"] |= _derived(done.stats)
        print(json.dumps(report))
    elif level and level.speculative and level.speedup:
        print(
            f"Speedup {level.speedup.median:.2f}x: {level.speculative.tokens_per_second.median:.1f} tokens/s "
            f"against {level.plain.tokens_per_second.median:.1f} plain, prefill included; "
            f"{'the same text' if level.identical_outputs else 'the texts differ'}.",
            file=sys.stderr,
        )


def _derived(stats: SpeculationStats) -> dict[str, Any]:
    """The statistics that are properties, which `dataclasses.asdict` leaves out."""
    names = "num_accepted_tokens", "mean_accepted_length", "per_position_acceptance_rate"
    return {name: getattr(stats, name) for name in names}


def _summary(result: RequestOutput, printer: Printer) -> str:
    """The closing line on stderr: the output's length, its speed and how many drafts were accepted."""
    tokens = sum(len(done.token_ids) for done in result.outputs)
    line = f"\n{tokens} tokens ({', '.join(sorted({done.finish_reason for done in result.outputs}))})"
    # The speed leaves out the first rounds, which may have waited for the compiler.
    if len(steady := printer.arrivals[2 * len(result.outputs) :]) > 2 * len(result.outputs):
        line += f", {sum(count for _, count in steady[1:]) / (steady[-1][0] - steady[0][0]):.1f} tokens/s"
    stats = SpeculationStats.total(done.stats for done in result.outputs)
    if stats.num_drafts:
        rates = " ".join(f"{rate:.2f}" for rate in stats.per_position_acceptance_rate if rate) or "0"
        line += f". Mean accepted length {stats.mean_accepted_length:.2f} in {stats.num_drafts} drafts"
        line += f"; by position {rates}"
    return line + "."
