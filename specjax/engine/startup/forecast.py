"""Estimates of an engine's memory use and speed, from the configs alone, for `specjax inspect`."""

from __future__ import annotations

from dataclasses import dataclass

from specjax.checkpoint import count_parameters, weight_bytes
from specjax.engine.startup import memory
from specjax.engine.startup.loading import ModelSpec
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import pages_for
from specjax.models import build_model
from specjax_kernels import PAGE_SIZE


@dataclass(frozen=True)
class Roofline:
    """The estimated time of one request's plain step and of its round with drafts.

    Each time is the bytes that one device must read, divided by the vendor's memory bandwidth.
    """

    bandwidth: float
    plain_step_ms: float
    round_ms: float | None


@dataclass(frozen=True)
class Sizes:
    """The sizes of the whole target, however it is split over devices."""

    parameters: int
    active_parameters: int  # The parameters that one token uses, including the embedding and the head.
    weight_bytes: int
    cache_bytes_per_token: int
    fixed_bytes_per_sequence: int  # The caches of full sliding windows, and the recurrent state matrices.
    convolution_bytes_per_sequence: int
    speculation_bytes_per_sequence: int  # The recurrent state that is added to verify drafts.


@dataclass(frozen=True)
class Forecast:
    """An engine's memory plan and its estimated speed. Bytes are per device, and counts are per replica."""

    target: Sizes
    usable_bytes: int
    bytes: dict[str, int]
    num_speculative_tokens: int
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int
    context: int
    sequences_at_context: int
    sequences_at_max_model_len: int
    roofline: Roofline | None


def _sizes(plan: ModelSpec) -> Sizes:
    target = build_model(plan.files, Scope(plan.layout.ops, plan.precision.dtype, plan.config.kv_cache_dtype))
    spec = target.cache_spec
    matrices = 4 * spec.recurrence.shapes(1, 0)[0].size if spec.recurrence else 0
    return Sizes(
        *count_parameters(target),
        weight_bytes(target, plan.precision),
        sum(spec.page_bytes(group) for group in spec.groups if not group.window) // PAGE_SIZE,
        sum(spec.page_bytes(group) * pages_for(group.window or 0) for group in spec.groups) + matrices,
        spec.state_bytes(0) - matrices,
        spec.state_bytes(plan.layout.max_drafts) - spec.state_bytes(0),
    )


def forecast(plan: ModelSpec, context: int) -> Forecast:
    """Estimate what an engine would need and reach, with sequences of `context` tokens."""
    budget = plan.budget()
    layout, drafter = memory.fit(plan.config, plan.layout, budget), plan.drafter_spec
    context, num_drafts = min(context, layout.max_len), layout.default_drafts or layout.max_drafts
    roofline = None
    if bandwidth := layout.ops.bandwidth:
        own, *others = (spec.sequence_bytes(context) + 2 * spec.state_bytes(0) for spec in layout.caches)
        step, whole = (
            weight_bytes(plan.target.read_each_pass, plan.precision, n) + own for n in (1, num_drafts + 1)
        )
        if drafter:
            whole += weight_bytes(drafter.reads(num_drafts), drafter.precision, 1) + sum(others)
        roofline = Roofline(bandwidth, 1e3 * step / bandwidth, 1e3 * whole / bandwidth if drafter else None)
    costs = budget.costs(layout)
    for pool in layout.pools:
        name = f"{'drafter' if pool.cache else 'target'} {'windows' if pool.group.window else 'KV cache'}"
        costs[name] = costs.get(name, 0) + (pool.pages + 1) * pool.page_bytes

    def sequences(length: int) -> int:
        """Return how many sequences of this length fit in the cache at once."""
        paged = min(
            pool.pages // pages_for(min(length, pool.group.window or length)) for pool in layout.pools
        )
        return min(paged, layout.num_slots) if layout.state_bytes else paged

    limiting = [pool for pool in layout.pools if not pool.group.window] or layout.pools
    return Forecast(
        _sizes(plan),
        budget.usable,
        costs,
        num_drafts,
        layout.max_len,
        layout.num_slots,
        min(pool.pages for pool in limiting) * PAGE_SIZE,
        context,
        sequences(context),
        sequences(layout.max_len),
        roofline,
    )
