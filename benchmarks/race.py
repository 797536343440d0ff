"""Timing engines on one workload, closely enough to tell 0.97 from 1 on a machine whose speed drifts.

They take turns of a fraction of a second, and the next turn goes to the one that has got the least far.
"""

import functools
import gc
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from specjax import Completion, Delta
from specjax.bench.measure import Job
from specjax.engine import Engine, LoadedModel

Phase = tuple[Sequence[Job], int]  # Jobs, and how many of them are in flight at once.

_TURN_SECONDS = 0.25


@dataclass
class Lane:
    seconds: float = 0
    progress: int = 0  # In prompt and output tokens.
    replies: dict[int, Completion] = field(default_factory=dict)

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply.token_ids) for reply in self.replies.values()) / self.seconds

    @property
    def texts(self) -> list[list[int]]:
        return [self.replies[index].token_ids for index in sorted(self.replies)]


@dataclass
class Entrant:
    engine: Engine
    cap: int | None = None  # On N.
    phases: Sequence[Phase] | None = None  # In place of the race's.


def warm(loaded: LoadedModel, like: Engine | None = None) -> Engine:
    """`like` has the same model, and lends its compiled programs."""
    engine = Engine(loaded)
    if like:
        engine.runner.programs = like.runner.programs
    engine.warm_up()
    gc.collect()  # Otherwise the one full collection that is now due would fall on one entrant's clock.
    return engine


def _rounds(entrant: Entrant, phases: Sequence[Phase], lane: Lane) -> Iterator[None]:
    engine, submitted = entrant.engine, 0

    def note(index: int, delta: Delta) -> None:
        lane.progress += 2 * len(delta.token_ids)
        if delta.completion:
            lane.replies[index] = delta.completion

    waiting = deque((*job, streams) for jobs, streams in phases for job in jobs)
    while waiting or engine.busy:
        while waiting and submitted - len(lane.replies) < waiting[0][2]:
            prompt, params, _ = waiting.popleft()
            params = params.model_copy(update={"max_speculative_tokens": entrant.cap})
            engine.submit(engine.prepare(prompt, params, functools.partial(note, submitted)))
            submitted += 1
        before = engine.totals.prompt_tokens
        engine.step()
        lane.progress += (engine.totals.prompt_tokens - before) // 4
        yield


def race(entrants: dict[str, Entrant], phases: Sequence[Phase]) -> dict[str, Lane]:
    """No prompt has been seen before: the prefix cache and the lookup's corpus start empty."""
    lanes = {name: Lane() for name in entrants}
    running = {
        name: _rounds(entrant, entrant.phases or phases, lanes[name]) for name, entrant in entrants.items()
    }
    for entrant in entrants.values():
        entrant.engine.reset_prefix_cache()
    while running:
        name = min(running, key=lambda name: lanes[name].progress)
        start = time.perf_counter()
        for _ in running[name]:
            if time.perf_counter() - start > _TURN_SECONDS:
                break
        else:
            del running[name]
        entrants[name].engine.runner.wait()
        lanes[name].seconds += time.perf_counter() - start
    return lanes
