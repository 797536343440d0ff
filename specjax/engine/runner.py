"""The boundary between host and device. It holds the device's state, and passes it from call to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from specjax.decoding.plan import Plan, Report
from specjax.decoding.round import Models
from specjax.decoding.state import (
    BANNED,
    GENERATED,
    IN_PROMPT,
    STOPS,
    Guidance,
    Layout,
    Penalties,
    Requests,
    State,
)
from specjax.engine.programs import Call, Programs, pack
from specjax.engine.scheduler import Slot
from specjax.engine.startup.devices import explain_out_of_memory
from specjax.layers.cache_spec import pages_for
from specjax_kernels import Filters


class Runner:
    """Launches work on the device, and returns without waiting.

    A program is compiled when it is first used.
    """

    def __init__(self, layout: Layout, models: Models) -> None:
        self._layout, self.programs = layout, Programs(layout, models)
        self.on_host = layout.ops.on_host
        with explain_out_of_memory("making the KV cache", "Lower gpu_memory_utilization or the cache's size"):
            self.state: State = jax.block_until_ready(self.programs.new_state())

    def reset(self) -> None:
        del self.state  # The device may not have room for two caches.
        self.state = self.programs.new_state()

    def wait(self) -> None:
        jax.block_until_ready(self.state)

    def describe(self, slot: Slot) -> Requests:
        """Return a slot's row of `Requests`.

        This runs on the host alone, so a failure leaves the state whole.
        """
        return _describe(slot, self._layout, self.state.requests)

    def admit(self, slot: Slot, request: Requests) -> None:
        """Copy a request and its page tables into its slot on the device."""
        tables = [np.zeros(pages_for(spec.max_len), np.int32) for spec in self._layout.pools]
        for row, table in zip(tables, slot.tables, strict=True):
            if table:
                row[: len(table.pages)] = table.pages
        self.state = self.programs.admit(
            self.state, np.int32(slot.index), request, tables, np.array(slot.num_cached, np.int32)
        )
        if slot.snapshot is not None:
            self.copy_recurrent(slot.snapshot, slot.index)

    def copy_recurrent(self, source: int, destination: int) -> None:
        self.state = self.programs.copy_recurrent(self.state, np.int32(source), np.int32(destination))

    def guide(self, index: int, block: Guidance) -> None:
        self.state = self.programs.guide(self.state, np.int32(index), block)

    def run(
        self, plan: Plan, tokens: int, drafting: int, between: Callable[[], None] | None = None
    ) -> Report:
        """Launch a round: a pass over at most `tokens` rows, and then drafts for at most `drafting` slots.

        `between` is called when only the pass has been launched.
        """
        (first, *rest), words = self.programs.calls_for(plan, tokens, drafting), pack(plan)
        if rest and not self.on_host:  # One transfer for all the calls.
            words = jax.device_put(words, self._layout.placement.sharding(P()))
        self.state, report = self.programs.run(first, self.state, words)
        if between:
            between()
        for call in rest:
            self.state, cached = self.programs.run(call, self.state, words)
            report = report if cached is None else report._replace(cached=cached)
        return report

    def run_idle(self, calls: list[Call]) -> None:
        """Run each call without any rows, so that its kernels are loaded and its memory is known to fit."""
        for call in calls:
            self.state, _ = self.programs.run(
                call, self.state, pack(Plan.blank(self._layout, call.name == "plain"))
            )


def _describe(slot: Slot, layout: Layout, like: Requests) -> Requests:
    """Build a slot's row of `Requests`, in the dtypes of `like`."""
    sample, request = slot.sample, slot.sample.request
    params, prompt_length, length = request.params, len(request.prompt), len(sample.tokens)
    tokens = np.zeros(layout.max_len, np.int32)
    tokens[:length] = sample.tokens
    generated = np.bincount(tokens[prompt_length:length], minlength=layout.vocab_size)
    marks = GENERATED * generated.astype(np.int32)
    marks[tokens[:prompt_length]] |= IN_PROMPT
    marks[list(request.stop_ids)] |= STOPS
    bias = np.zeros(layout.vocab_size, np.float32)
    bias[list(params.logit_bias)] = list(params.logit_bias.values())
    if request.banned:
        bias[request.banned.always] = BANNED
    # In float32, neither may become 0, and penalised logits must keep their order.
    top_p, repetition = max(params.top_p, 1e-20), min(max(params.repetition_penalty, 1e-20), 1e20)
    penalties = repetition, params.frequency_penalty, params.presence_penalty
    top_k = params.top_k if 0 < params.top_k < layout.vocab_size else 0
    row = cast(Any, Requests)(
        tokens=tokens,
        length=length,
        min_length=min(prompt_length + params.min_tokens, request.max_length),
        max_length=request.max_length,
        running=True,
        keys=sample.key,
        filters=Filters._make([params.temperature, top_k, top_p, params.min_p]),
        penalties=Penalties._make(penalties),
        marks=marks,
        bias=bias,
        adjusts=bool(params.logit_bias or request.banned) or penalties != (1, 0, 0),
        guided=False,  # The first mask sets this.
        scores_output=params.logprobs is not None or slot.captured,
        scores_prompt=slot.scores_prompt,
    )
    return jax.tree.map(lambda value, rows: np.asarray(value, rows.dtype), row, like)
