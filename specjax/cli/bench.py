"""The `specjax bench` command, which times a model with and without its drafter, or a running server."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from specjax.bench.datasets import HUB_SETS, load_prompts
from specjax.bench.random_prompts import RandomPrompts, ordinary_tokens, range_ratios
from specjax.cli.options import (
    Json,
    Raw,
    TemplateOptions,
    json_object,
    split_flags,
    with_settings,
    without_learning,
)
from specjax.config import EngineConfig
from specjax.errors import InputError

if TYPE_CHECKING:
    from specjax.bench.measure import Level
    from specjax.engine.startup.loading import LoadedModel

FORMAT_VERSION = 1
_MAX_LENGTH = 1 << 24
_SOURCES = f"A JSONL, JSON, CSV, Parquet or text file, or {', '.join(HUB_SETS)}"

Dataset = Annotated[str, typer.Option(help=f"{_SOURCES}.")]
PromptColumn = Annotated[str | None, typer.Option(help="The field or column that holds the prompt.")]


def _length(*names: str, least: int, text: str) -> Any:
    return typer.Option(*names, min=least, max=_MAX_LENGTH, help=text)


@with_settings(without=["n", "max_num_seqs"])
def bench(
    dataset: Annotated[
        str | None, typer.Option("--dataset", "--dataset-name", help=f"{_SOURCES}, or random.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A Hugging Face id or folder; optional with --endpoint."),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(help="Time a running server instead, at grpc://HOST:PORT or http://HOST:PORT."),
    ] = None,
    request_rate: Annotated[
        float | None, typer.Option(help="With --endpoint, send this many requests a second, at random times.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SPECJAX_API_KEY", help="The server's key.")] = None,
    ca_certs: Annotated[Path | None, typer.Option(help="A PEM file of TLS authorities to trust.")] = None,
    prompt_column: PromptColumn = None,
    num_prompts: Annotated[
        int, typer.Option(min=0, help="Use this many prompts from the start of the data set. 0 uses all.")
    ] = 8,
    concurrency: Annotated[
        str | None,
        typer.Option(
            "--concurrency",
            "--max-concurrency",
            help="Requests in flight, or a list such as 1,4,16. Default: 1; no limit with a rate.",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="How many times to run all the prompts.")] = 3,
    input_len: Annotated[
        int | None,
        _length(
            "--random-input-len", "--input-len", least=1, text="A random prompt's tokens. Default: 1024."
        ),
    ] = None,
    output_len: Annotated[
        int | None,
        _length("--random-output-len", "--output-len", least=1, text="Its output's tokens. Default: 128."),
    ] = None,
    prefix_len: Annotated[
        int | None, _length("--random-prefix-len", least=0, text="Further tokens that begin every prompt.")
    ] = None,
    random_range_ratio: Annotated[
        str | None, typer.Option(help="The share by which random lengths may vary either way. Default: 0.")
    ] = None,
    raw: Raw = False,
    template_options: TemplateOptions = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Time plain against speculative decoding, or time a running server.

    The two kinds of decoding run in turns. By default, sampling is greedy and stops at 128 tokens.
    """
    if dataset is None:
        raise InputError(f"--dataset is missing. Give a file of prompts, {', '.join(HUB_SETS)} or random.")
    lengths = {"input_len": input_len, "output_len": output_len, "prefix_len": prefix_len}
    random = _random_prompts(dataset, lengths, random_range_ratio, flags)
    if random:
        flags |= {"max_tokens": random.output_len, "ignore_eos": flags["ignore_eos"] is not False}
    settings, sampling = split_timing_flags(flags)
    levels = whole_numbers("--concurrency", concurrency or "1")
    if request_rate is not None and not (endpoint and request_rate > 0):
        raise InputError("--request-rate takes a positive number, and needs --endpoint.")
    template = json_object("--chat-template-kwargs", template_options)
    if random and (prompt_column or template or not num_prompts):
        raise InputError(
            "The data set random has no columns, no chat template and no end. Leave out --prompt-column, "
            "--chat-template-kwargs and --num-prompts 0."
        )
    prompts: list[Any] = [] if random else load_prompts(dataset, prompt_column, raw)[: num_prompts or None]
    samplings, count = seeded(sampling, len(prompts) or 1), len(prompts) or num_prompts
    source = {"dataset": dataset} | ({"random": dataclasses.asdict(random)} if random else {})

    if endpoint:
        tokenizer = settings.pop("tokenizer", None) if random else None
        for name in settings:
            raise InputError(f"{name} is the server's to set. With --endpoint, leave it out.")
        from specjax.cli import bench_endpoint as remote

        server = remote.Endpoint(endpoint, model, api_key, ca_certs)
        remote.check(server)
        # Random prompts are never sent twice, so the server's caches hold only their shared prefix.
        fresh = random and _draw(random, remote.vocabulary(server, tokenizer), sampling)

        def take(number: int) -> list[remote.Job]:
            pairs = fresh or itertools.cycle(zip(prompts, samplings, strict=True))
            return [remote.Job(*pair, raw, template) for pair in itertools.islice(pairs, number)]

        reports, columns = remote.measure(
            server, take, count, [None] if request_rate and not concurrency else levels, request_rate, repeats
        )
        for failure in {report["first_failure"] for report in reports} - {None}:
            print(f"Some requests failed, such as: {failure}", file=sys.stderr)
        if as_json:
            head = {"format_version": FORMAT_VERSION, "endpoint": endpoint, **source}
            body = {"sampling": samplings[0], "repeats": repeats, "levels": reports}
            print(json.dumps(head | body, indent=2))
        else:
            show_table(f"{endpoint} on {dataset}", columns)
        return
    if model is None:
        raise InputError("There is nothing to time. Give a MODEL, or --endpoint.")
    config = EngineConfig(model=model, **settings, max_num_seqs=max(levels), enable_prefix_caching=False)
    config = without_learning(config)

    from specjax.bench.measure import compare, make_jobs
    from specjax.engine import Engine, load_model, resolve_target
    from specjax_kernels.platforms import describe_devices

    config = resolve_target(config)
    drafts = config.speculative_config is not None
    loaded = load_model(config, engines=1 + drafts)
    engines = [Engine(loaded.without_drafter()), *([Engine(loaded)] if drafts else [])]
    if random:  # Each request in flight gets its own prompt, or a lookup would find another's reply.
        drawn = list(
            itertools.islice(_draw(random, _vocabulary(loaded, random), sampling), max(count, *levels))
        )
        prompts, samplings = [{"prompt_token_ids": ids} for ids, _ in drawn], [own for _, own in drawn]
    jobs = make_jobs(engines, dataset, prompts, samplings, template, raw)
    for engine in engines:
        engine.warm_up()
    results = [compare(engines, jobs[: max(count, level)], level, repeats) for level in levels]

    machine = {"device": describe_devices()[0], "kernels": loaded.layout.ops.description}
    if as_json:
        report = {
            "format_version": FORMAT_VERSION,
            "settings": config.model_dump(exclude_unset=True),
            "num_speculative_tokens": loaded.layout.max_drafts,
            "automatic": loaded.layout.policy.automatic,
            "sampling": jobs[0][1].model_dump(exclude_defaults=True),
            **source,
            "repeats": repeats,
            **machine,
            "levels": [dataclasses.asdict(level) for level in results],
        }
        print(json.dumps(report, indent=2))
    else:
        title = f"{model} on {dataset}\n{'; '.join(machine.values())}"
        title += f"\nMedians of {repeats} repeats, with their range"
        show_table(title, {str(level.concurrency): _column(level) for level in results})


def _random_prompts(
    dataset: str, lengths: dict[str, int | None], ratio: str | None, flags: dict[str, Any]
) -> RandomPrompts | None:
    """Return the random data set that the flags describe, or None if the data set is another one."""
    given: dict[str, Any] = {name: value for name, value in lengths.items() if value is not None}
    if dataset.lower() != "random" or Path(dataset).is_file():
        for name in [*given, *["range_ratio"] * (ratio is not None)]:
            raise InputError(
                f"--random-{name.replace('_', '-')} needs --dataset random. With other data sets, "
                "--max-tokens limits the output."
            )
        return None
    if (limit := flags["max_tokens"]) is not None and given.setdefault("output_len", limit) != limit:
        raise InputError("--random-output-len and --max-tokens both set the output's length. Keep one.")
    given["input_ratio"], given["output_ratio"] = range_ratios(ratio or "0")
    return RandomPrompts(**given, seed=flags.get("seed") or 0)


def _draw(
    random: RandomPrompts, vocabulary: Sequence[int], sampling: dict[str, Any]
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yield random prompts without end, each with its sampling settings."""
    for index, (ids, length) in enumerate(random.draw(vocabulary)):
        yield ids, seeded(sampling | {"max_tokens": length, "seed": random.seed + index}, 1)[0]


def _vocabulary(loaded: LoadedModel, random: RandomPrompts) -> Sequence[int]:
    """Check that the random requests fit a model, and return the token ids to make their prompts of."""
    if random.longest > loaded.layout.max_len:
        raise InputError(
            f"A random prompt and its output may have {random.longest} tokens, and the context has "
            f"{loaded.layout.max_len}. Lower --random-input-len or --random-output-len."
        )
    size = loaded.layout.vocab_size
    return [id for id in ordinary_tokens(loaded.tokenizer) if id < size] if loaded.tokenizer else range(size)


def split_timing_flags(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the flags as `split_flags` does, with outputs of at most 128 tokens by default."""
    return split_flags({"max_tokens": 128} | {k: v for k, v in flags.items() if v is not None})


def whole_numbers(flag: str, text: str) -> list[int]:
    """Parse a flag's list of positive whole numbers, such as 1,4,16."""
    if not re.fullmatch(r"\s*[1-9]\d{0,4}([\s,]+[1-9]\d{0,4})*[\s,]*", text):
        raise InputError(f"{flag} takes positive whole numbers, such as 1,4,16, not {text!r}.")
    return [int(number) for number in re.findall(r"\d+", text)]


def seeded(sampling: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Each prompt's sampling settings: greedy by default, and seeded so that repeats give the same text."""
    return [{"temperature": 0, **sampling, "seed": sampling.get("seed", 0) + i} for i in range(count)]


def _column(level: Level) -> dict[str, str]:
    """The table's cells for one concurrency level, by row name."""
    cells = {"Requests": str(level.requests)}
    for name, speed in (("Plain", level.plain), ("Speculative", level.speculative)):
        if speed:
            cells[f"{name} tokens/s"] = speed.tokens_per_second.describe(1)
            cells[f"{name} first token, ms"] = f"{speed.time_to_first_token_ms:.0f}"
    if level.speedup:
        cost = level.round_cost_in_plain_steps
        cells["Speedup"] = level.speedup.describe()
        cells["Mean accepted length"] = f"{level.mean_accepted_length:.2f}"
        cells["Acceptance by position"] = " ".join(
            f"{rate:.2f}" for rate in level.per_position_acceptance_rate or [] if rate
        )
        cells["Round cost, plain steps"] = f"{cost:.2f}" if cost else "-"
        cells["Same text as plain"] = f"{level.identical_outputs} of {level.requests}"
    return cells


def show_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    """Print a table with a column for each concurrency level. A column maps row names to cells."""
    table = Table("Concurrency", *columns, box=None, pad_edge=False)
    for name in next(iter(columns.values())):
        table.add_row(name, *(column[name] for column in columns.values()))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{title}\n", soft_wrap=True)
    console.print(table)
