"""Generating answers with the engine while keeping the target's hidden states."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjax.config import MAX_LOGPROBS, EngineConfig, SamplingParams
from specjax.decoding.round import as_features
from specjax.drafters import Context, Drafter, DrafterSpec, Memory, Observed, Setup
from specjax.engine import Engine, Request, load_model
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import Group, Place, pages_for
from specjax.outputs import Delta
from specjax_kernels import KVPages

Job = tuple[Sequence[int], SamplingParams]


class Answer(NamedTuple):
    """A prompt and its answer, with a row for each token."""

    tokens: np.ndarray
    features: np.ndarray  # The taps. They are zero for the last token, which the target never consumed.
    top_ids: np.ndarray  # The tokens that the target found likeliest at this position.
    top_probs: np.ndarray  # Their probabilities, which are zero in the prompt.


class Recorder(Drafter):
    """A drafter that makes no drafts, and only stores the taps in its cache.

    Each tap takes one layer of the cache, half as keys and half as values. So the states are paged, shared
    between prompts and sized to the memory like any other cache.
    """

    default_drafts = 0
    uses_pick = False

    def __init__(self, taps: tuple[int, ...], setup: Setup) -> None:
        self.taps, self.ops = taps, setup.ops
        half = setup.target.config.hidden_size // 2
        group = Group(1, half, half, layers=len(taps))
        self.cache_spec = setup.target.cache_spec._replace(groups=(group,), recurrence=None)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        assert memory.cache is not None
        step = CachePass(self.ops, memory.cache, seen.rows)
        for layer, state in enumerate(seen.hidden.taps):
            step.store(Place(0, layer), *jnp.split(state[:, None], 2, axis=2))
        return memory._replace(cache=step.commit(seen.kept))


@jax.jit
def _gather(cache: KVPages, pages: Array) -> Array:
    """Read the taps that a `Recorder` stored in `pages`, as float16 with a row for each token."""
    halves = jnp.concatenate([cache.keys[:, pages, 0].swapaxes(2, 3), cache.values[:, pages, 0]], axis=3)
    return as_features([tap.reshape(-1, halves.shape[3]) for tap in halves])


def record(config: EngineConfig, taps: Sequence[int], jobs: Iterable[Job]) -> Iterator[Answer]:
    """Generate an answer for each job, and yield the answers in the order of the jobs."""

    def prepare(setup: Setup) -> DrafterSpec:
        recorder = Recorder(tuple(taps), setup)
        return DrafterSpec(recorder, lambda: recorder)

    engine = Engine(dataclasses.replace(load_model(config, prepare_drafter=prepare), tokenizer=None))
    top = min(MAX_LOGPROBS, engine.layout.vocab_size)
    done: dict[Request, Answer] = {}

    def collect(request: Request, delta: Delta) -> None:
        """Copy a finished request's states. A sample still has its pages when its last delta arrives."""
        if delta.completion is None or delta.finish_reason == "abort":
            return
        [sample], cache = request.samples, engine.runner.state.memory.cache
        table, length = engine.scheduler.running[sample].tables[-1], len(sample.tokens)
        assert cache and table and delta.completion.logprobs
        pages = np.resize(np.array(table.pages, np.int32), 1 << (pages_for(length) - 1).bit_length())
        features = np.array(_gather(cache.pages[0], pages))[:length]
        features[-1] = 0
        ids, probs = np.zeros((length, top), np.int32), np.zeros((length, top), np.float16)
        for row, options in enumerate(delta.completion.logprobs, len(request.prompt)):
            best = sorted(options.items(), key=lambda item: -item[1].logprob)[:top]
            ids[row] = [token for token, _ in best]
            probs[row] = np.exp([option.logprob for _, option in best])
        done[request] = Answer(np.array(sample.tokens, np.int32), features, ids, probs)

    queue: deque[Request] = deque()
    remaining = iter(jobs)
    while True:
        while len(engine.scheduler.waiting) < 2 and (job := next(remaining, None)):
            queue.append(engine.prepare(job[0], job[1].model_copy(update={"logprobs": top})))
            queue[-1].on_delta = functools.partial(collect, queue[-1])
            engine.submit(queue[-1])
        if not queue:
            return
        engine.step()
        queue[0].check()
        while queue and queue[0] in done:
            yield done.pop(queue.popleft())
