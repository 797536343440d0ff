"""The edge between host and device: the compiled calls, their buckets, and the state they pass on."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from specjax.decoding import round as rounds
from specjax.decoding.round import Models, Plan, Report
from specjax.decoding.state import (
    GENERATED,
    IN_PROMPT,
    STOPS,
    Layout,
    Penalties,
    Requests,
    State,
    admit,
    new_state,
)
from specjax.engine.scheduler import Seat
from specjax.layers.cache import pages_for
from specjax_kernels import Filters


def _buckets(first: int, last: int, growth: int) -> list[int]:
    return [last] if first >= last else [first, *_buckets(first * growth, last, growth)]


class Runner:
    """Launches work and returns at once. Each bucket is compiled when it is first used."""

    def __init__(self, layout: Layout, models: Models) -> None:
        self._layout = layout
        # Walking the modules on every call would cost more than a small model's whole step.
        self._weights, structure = jax.tree.flatten(models)

        def compiled(call: Callable[..., Any]) -> Any:
            def flat(width: int, weights: list[jax.Array], *args: Any) -> Any:
                return call(layout, width, jax.tree.unflatten(structure, weights), *args)

            flat.__name__ = call.__name__
            return jax.jit(flat, static_argnums=0, donate_argnums=2)

        self._verify, self._propose = compiled(rounds.verify), compiled(rounds.propose)
        self._admit = jax.jit(admit, donate_argnums=0)
        self._new_state = jax.jit(functools.partial(new_state, layout, models.drafter))
        growth = 8 if layout.ops.skips_padding else 2
        self.token_buckets = _buckets(layout.depth + 1, layout.max_tokens, growth)
        self.request_buckets = _buckets(1, layout.num_slots, growth) if layout.depth else []
        self.state: State = self._new_state()

    def reset(self) -> None:
        del self.state  # The device may not have room for two caches.
        self.state = self._new_state()

    def wait(self) -> None:
        jax.block_until_ready(self.state)

    def admit(self, seat: Seat) -> None:
        tables = [np.zeros(pages_for(spec.max_len), np.int32) for spec in self._layout.caches]
        for row, table in zip(tables, seat.tables, strict=True):
            if table:
                row[: len(table.pages)] = table.pages
        request = _describe(seat, self._layout, self.state.requests)
        self.state = self._admit(self.state, np.int32(seat.slot), request, tables, np.int32(seat.cached))

    def run(self, plan: Plan, tokens: int, drafting: int) -> Report:
        """One round: a pass over at most `tokens` rows, then drafts for at most `drafting` slots."""
        width = self.token_buckets[bisect.bisect_left(self.token_buckets, tokens)]
        self.state, report = self._verify(width, self._weights, self.state, plan)
        if drafting and self.request_buckets:
            width = self.request_buckets[bisect.bisect_left(self.request_buckets, drafting)]
            self.state = self._propose(width, self._weights, self.state)
        return report


def _describe(seat: Seat, layout: Layout, like: Requests) -> Requests:
    """A seat's row of `Requests`, in the dtypes of `like`."""
    sample, request = seat.sample, seat.sample.request
    params, prompt_length, length = request.params, len(request.prompt), len(sample.tokens)
    tokens = np.zeros(layout.max_len, np.int32)
    tokens[:length] = sample.tokens
    marks = GENERATED * np.bincount(tokens[prompt_length:length], minlength=layout.vocab_size).astype(
        np.int32
    )
    marks[tokens[:prompt_length]] |= IN_PROMPT
    marks[list(request.stop_ids)] |= STOPS
    bias = np.zeros(layout.vocab_size, np.float32)
    bias[list(params.logit_bias)] = list(params.logit_bias.values())
    repetition = min(max(params.repetition_penalty, 1e-30), 1e30)  # So that it survives float32.
    penalties = repetition, params.frequency_penalty, params.presence_penalty
    top_k = params.top_k if 0 < params.top_k < layout.vocab_size else 0
    row = cast(Any, Requests)(
        tokens=tokens,
        length=length,
        min_length=min(prompt_length + params.min_tokens, request.max_length),
        max_length=request.max_length,
        running=True,
        keys=sample.key,
        filters=Filters._make([params.temperature, top_k, params.top_p, params.min_p]),
        penalties=Penalties._make(penalties),
        marks=marks,
        bias=bias,
        adjusts=bool(params.logit_bias) or penalties != (1, 0, 0),
        scores_output=params.logprobs is not None,
        scores_prompt=seat.scores_prompt,
    )
    return jax.tree.map(lambda value, rows: np.asarray(value, rows.dtype), row, like)
