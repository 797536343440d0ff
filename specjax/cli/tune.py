"""The `specjax tune` command, which finds the fastest drafting method and number of drafts (N) by timing."""

from __future__ import annotations

import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax.bench.datasets import load_prompts
from specjax.cli.bench import Dataset, PromptColumn, seeded, show_table, split_timing_flags, whole_numbers
from specjax.cli.options import (
    Json,
    Model,
    Raw,
    TemplateOptions,
    json_object,
    with_settings,
    without_learning,
)
from specjax.config import EngineConfig, SpeculativeConfig
from specjax.config.base import log
from specjax.errors import InputError

if TYPE_CHECKING:
    from specjax.bench.tune.report import Report

FORMAT_VERSION = 1


@with_settings(without=["speculative_config", "spec_tokens", "max_speculative_tokens", "n", "max_num_seqs"])
def tune(
    model: Model,
    dataset: Dataset,
    speculative_config: Annotated[
        list[str] | None,
        typer.Option(
            "--speculative-config",
            "-sc",
            help="A method to try, as vLLM's JSON; repeat for more. Default: those that need no checkpoint.",
        ),
    ] = None,
    spec_tokens: Annotated[
        str | None,
        typer.Option(help="The numbers of drafts to try, such as 1,2,4. Default: a range for each method."),
    ] = None,
    concurrency: Annotated[str, typer.Option(help="The numbers of requests in flight to time.")] = "1,4,16",
    prompt_column: PromptColumn = None,
    num_prompts: Annotated[
        int, typer.Option(min=0, help="How many prompts to use, or the concurrency if larger. 0 uses all.")
    ] = 4,
    repeats: Annotated[int, typer.Option(min=2, help="How many times to run all the prompts.")] = 3,
    out: Annotated[Path, typer.Option(help="Where to write the HTML report.")] = Path("specjax-tune.html"),
    raw: Raw = False,
    template_options: TemplateOptions = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find the fastest speculative config for MODEL on a data set.

    This times each method, number of drafts and concurrency against plain decoding. It prints the config to
    use, and writes an HTML report.
    """
    levels = sorted({*whole_numbers("--concurrency", concurrency)})
    draft_counts = None if spec_tokens is None else whole_numbers("--spec-tokens", spec_tokens)
    SpeculativeConfig(num_speculative_tokens=max(draft_counts or [1]))  # This refuses too large an N.
    configs = []
    for text in speculative_config or [None]:  # type: ignore[list-item]
        settings, sampling = split_timing_flags(flags | {"speculative_config": text})
        config = EngineConfig(model=model, **settings, max_num_seqs=levels[-1], enable_prefix_caching=False)
        configs.append(without_learning(config))
    template = json_object("--chat-template-kwargs", template_options)
    prompts = load_prompts(dataset, prompt_column, raw)
    counts = [max(num_prompts or len(prompts), level) for level in levels]
    prompts, out = prompts[: counts[-1]], out.expanduser()
    _check_writable(out, Path(dataset).expanduser())

    from specjax.bench.measure import make_jobs
    from specjax.bench.tune.candidates import load_candidates
    from specjax.bench.tune.choice import choose
    from specjax.bench.tune.report import Report
    from specjax.bench.tune.sweep import measure_level, sample_replies
    from specjax_kernels.platforms import describe_devices

    with _each_notice_once():
        candidates = load_candidates(configs, draft_counts)
        jobs = make_jobs(candidates.engines, dataset, prompts, seeded(sampling, len(prompts)), template, raw)
        methods, stages = [candidate.method for candidate in candidates.drafted], []
        for method in methods:
            _say(f"Trying {method.name} with N = auto, {', '.join(map(str, method.depths))}")
        _say(f"Compiling {len(candidates.engines)} engines")
        for engine in candidates.engines:
            engine.warm_up()
        for number, (level, count) in enumerate(zip(levels, counts, strict=True), 1):
            _say(f"Timing concurrency {level} ({number} of {len(levels)})")
            stages.append(measure_level(candidates, jobs[:count], level, repeats))
        replies = sample_replies(candidates, stages[0], prompts, jobs)

    loaded = candidates.plain.loaded
    report = Report(
        choose(methods, stages),
        loaded.config.model_dump(exclude_unset=True, exclude_none=True),
        jobs[0][1].model_dump(exclude_defaults=True),
        dataset,
        repeats,
        describe_devices()[0],
        loaded.layout.ops.description,
        methods,
        stages,
        replies,
    )
    if as_json:
        print(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(report)}, indent=2))
    else:
        _show(report)
    for note in report.notes:
        _say(note)
    with _writing(out):  # This comes last, so that a full disk does not lose the printed result too.
        out.write_text(report.html(), "utf-8")
    _say(f"The report is in {out}")


def _say(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {path}: {error.strerror}. Give another --out."
        ) from None


def _check_writable(path: Path, dataset: Path) -> None:
    """Check that the report can be written, without changing an earlier one or leaving an empty file."""
    with _writing(path):
        existed = path.exists()
        if existed and dataset.exists() and path.samefile(dataset):
            raise InputError(f"The report would replace the data set {dataset}. Give another --out.")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()


@contextmanager
def _each_notice_once() -> Iterator[None]:
    """Log each notice only once. Every engine would repeat the notices about the device and the target."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = len(seen)
        seen.add(record.getMessage())
        return len(seen) > known

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _show(report: Report) -> None:
    from specjax.bench.tune.results import label

    columns = {
        str(stage.concurrency): {"Plain tokens/s": stage.plain.tokens_per_second.describe(1)}
        | {
            label(point.method, point.num_speculative_tokens): point.speedup.describe()
            for point in stage.points
        }
        for stage in report.levels
    }
    title = f"{report.settings['model']} on {report.dataset}\n{report.device}; {report.kernels}"
    show_table(f"{title}\nSpeedups: medians of {report.repeats} repeats, with their range", columns)
    print(f"\nUse: {report.choice.name}. {report.choice.reason}")
    print(report.flag or "Leave --speculative-config out.")
