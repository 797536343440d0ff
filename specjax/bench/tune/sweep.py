"""Timing every method and N at one concurrency, and tracing the rounds of the best of them."""

from __future__ import annotations

from collections.abc import Sequence

from specjax.bench.measure import Job, Level, Speed, at_least, run_interleaved, run_jobs
from specjax.bench.records import Prompt
from specjax.bench.tune.candidates import Candidate, Candidates
from specjax.bench.tune.results import NumDrafts, Point, Reply, Stage
from specjax.bench.tune.tracing import pieces_of, round_time, trace
from specjax.engine import Engine
from specjax.replies.tools import Chat

_REPLIES = 3  # The number of sample replies that the report shows for each method.
_WARM_UP = {"max_tokens": 32, "min_tokens": 0}


def _contender(candidate: Candidate, num_drafts: NumDrafts, jobs: Sequence[Job]) -> tuple[Engine, list[Job]]:
    """Return the engine and the jobs that run a method at one N. A fixed N is a cap on each request."""
    if num_drafts == "auto":
        return candidate.automatic, list(jobs)
    return candidate.fixed, _with(jobs, max_speculative_tokens=num_drafts)


def _with(jobs: Sequence[Job], **changes: int) -> list[Job]:
    """Return the jobs with some of their sampling parameters changed."""
    return [(tokens, params.model_copy(update=changes)) for tokens, params in jobs]


def measure_level(candidates: Candidates, distinct: list[Job], concurrency: int, repeats: int) -> Stage:
    """Time plain decoding and every candidate at one concurrency. `distinct` has a job for each prompt.

    The time of a round is then broken down for plain decoding, and for each method at automatic N and at its
    fastest fixed N.
    """
    jobs = at_least(concurrency, distinct)
    # A short untimed run touches the pages, and lets automatic N measure what a round costs at this load.
    for engine in candidates.engines:
        run_jobs(engine, _with(jobs[:concurrency], **_WARM_UP), concurrency)
    entries: list[tuple[Candidate, NumDrafts]] = []
    for candidate in candidates.drafted:
        entries += [(candidate, "auto"), *((candidate, num_drafts) for num_drafts in candidate.method.depths)]
    contenders = [(candidates.plain, jobs), *(_contender(*entry, jobs) for entry in entries)]
    plain, *drafted = run_interleaved(contenders, concurrency, repeats)

    points = [
        _point(candidate.method.name, num_drafts, Level.of(concurrency, plain, runs))
        for (candidate, num_drafts), runs in zip(entries, drafted, strict=True)
    ]
    stage = Stage(concurrency, len(jobs), len(distinct), Speed.of(plain), points, [])
    few = jobs[: max(concurrency, _REPLIES)]
    times = [round_time(None, 0, trace(candidates.plain, few, concurrency))]
    for candidate in candidates.drafted:
        name = candidate.method.name
        for num_drafts in ("auto", _fastest_fixed(stage, name)):
            rounds = trace(*_contender(candidate, num_drafts, few), concurrency)
            times.append(round_time(name, num_drafts, rounds))
    stage.rounds.extend(filter(None, times))
    return stage


def sample_replies(
    candidates: Candidates, stage: Stage, prompts: list[Prompt], jobs: list[Job]
) -> list[Reply]:
    """Generate a few replies with each method, to show which drafts are accepted.

    They use the method's fastest fixed N, since automatic N makes no drafts where they do not help.
    """
    replies = []
    for candidate in candidates.drafted:
        num_drafts = _fastest_fixed(stage, candidate.method.name)
        engine, few = _contender(candidate, num_drafts, jobs[:_REPLIES])
        for prompt, job in zip(prompts, few, strict=False):
            pieces = pieces_of(trace(engine, [job], 1))
            replies.append(Reply(candidate.method.name, num_drafts, _as_text(prompt), pieces))
    return replies


def _fastest_fixed(stage: Stage, method: str) -> NumDrafts:
    points = stage.of(method)
    return max((n for n in points if n != "auto"), key=lambda n: points[n].speedup.median)


def _point(method: str, num_drafts: NumDrafts, level: Level) -> Point:
    assert level.speculative and level.speedup and level.mean_accepted_length
    rates = (level.per_position_acceptance_rate or [])[: None if num_drafts == "auto" else num_drafts]
    same, accepted = level.identical_outputs or 0, level.mean_accepted_length
    return Point(method, num_drafts, level.speculative, level.speedup, accepted, rates, same)


def _as_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    messages = prompt.messages if isinstance(prompt, Chat) else prompt
    return "\n\n".join(f"{x['role']}: {x.get('content') or x.get('tool_calls') or ''}" for x in messages)
