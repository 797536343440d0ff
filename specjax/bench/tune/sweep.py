"""Timing every method and N at one concurrency, and a closer look at the best of them."""

from __future__ import annotations

from collections.abc import Sequence

from specjax.bench.measure import Job, Level, Speed, at_least, run_jobs, take_turns
from specjax.bench.records import Prompt
from specjax.bench.tune.lineup import Entrant, Lineup
from specjax.bench.tune.results import Depth, Point, Reply, Stage
from specjax.bench.tune.tracing import pieces_of, round_time, trace
from specjax.engine import Engine
from specjax.replies.tools import Chat

_REPLIES = 3  # For each method.
_REHEARSAL = {"max_tokens": 32, "min_tokens": 0}


def _contender(entrant: Entrant, depth: Depth, jobs: Sequence[Job]) -> tuple[Engine, list[Job]]:
    if depth == "auto":
        return entrant.automatic, list(jobs)
    return entrant.fixed, _with(jobs, max_speculative_tokens=depth)


def _with(jobs: Sequence[Job], **changes: int) -> list[Job]:
    return [(tokens, params.model_copy(update=changes)) for tokens, params in jobs]


def measure_stage(lineup: Lineup, distinct: list[Job], concurrency: int, repeats: int) -> Stage:
    jobs = at_least(concurrency, distinct)
    for engine in lineup.engines:  # Pages are touched, and automatic N sees what a round costs at this load.
        run_jobs(engine, _with(jobs[:concurrency], **_REHEARSAL), concurrency)
    entries: list[tuple[Entrant, Depth]] = []
    for entrant in lineup.entrants:
        entries += [(entrant, "auto"), *((entrant, depth) for depth in entrant.method.depths)]
    contenders = [(lineup.plain, jobs), *(_contender(*entry, jobs) for entry in entries)]
    plain, *drafted = take_turns(contenders, concurrency, repeats)

    points = [
        _point(entrant.method.name, depth, Level.of(concurrency, plain, runs))
        for (entrant, depth), runs in zip(entries, drafted, strict=True)
    ]
    stage = Stage(concurrency, len(jobs), len(distinct), Speed.of(plain), points, [])
    few = jobs[: max(concurrency, _REPLIES)]
    times = [round_time(None, 0, trace(lineup.plain, few, concurrency))]
    for entrant in lineup.entrants:
        name = entrant.method.name
        for depth in ("auto", _fastest_fixed(stage, name)):
            times.append(round_time(name, depth, trace(*_contender(entrant, depth, few), concurrency)))
    stage.rounds.extend(filter(None, times))
    return stage


def sample_replies(lineup: Lineup, stage: Stage, prompts: list[Prompt], jobs: list[Job]) -> list[Reply]:
    """At each method's fastest fixed N, since automatic N shows no drafts where they do not pay."""
    replies = []
    for entrant in lineup.entrants:
        depth = _fastest_fixed(stage, entrant.method.name)
        engine, few = _contender(entrant, depth, jobs[:_REPLIES])
        for prompt, job in zip(prompts, few, strict=False):
            pieces = pieces_of(trace(engine, [job], 1))
            replies.append(Reply(entrant.method.name, depth, _as_text(prompt), pieces))
    return replies


def _fastest_fixed(stage: Stage, method: str) -> Depth:
    points = stage.of(method)
    return max((depth for depth in points if depth != "auto"), key=lambda depth: points[depth].speedup.median)


def _point(method: str, depth: Depth, level: Level) -> Point:
    assert level.speculative and level.speedup and level.mean_accepted_length
    rates = (level.per_position_acceptance_rate or [])[: None if depth == "auto" else depth]
    same = level.identical_outputs or 0
    return Point(method, depth, level.speculative, level.speedup, level.mean_accepted_length, rates, same)


def _as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    messages = prompt.messages if isinstance(prompt, Chat) else prompt
    return "\n\n".join(f"{x['role']}: {x.get('content') or x.get('tool_calls') or ''}" for x in messages)
