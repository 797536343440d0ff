"""What an engine would take and could reach, from the configs alone."""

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
    """An estimate for one request: the bytes that a device must read, at its vendor's bandwidth."""

    bandwidth: float
    plain_step_ms: float
    round_ms: float | None


@dataclass(frozen=True)
class Sizes:
    """Of the whole target, however it is split."""

    parameters: int
    active_parameters: int  # With the embedding and the head.
    weight_bytes: int
    cache_bytes_per_token: int
    fixed_bytes_per_sequence: int  # Full windows, and recurrent matrices.
    convolution_bytes_per_sequence: int
    speculation_bytes_per_sequence: int  # What drafts add to those.


@dataclass(frozen=True)
class Forecast:
    """Bytes are those of one device, and counts those of one replica."""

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
    budget = plan.budget()
    layout, drafter = memory.fit(plan.config, plan.layout, budget), plan.drafter_spec
    context, roofline, num_drafts = (
        min(context, layout.max_len),
        None,
        layout.default_drafts or layout.max_drafts,
    )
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
        paged = min(
            pool.pages // pages_for(min(length, pool.group.window or length)) for pool in layout.pools
        )
        return min(paged, layout.num_slots) if layout.state_bytes else paged

    return Forecast(
        _sizes(plan),
        budget.usable,
        costs,
        num_drafts,
        layout.max_len,
        layout.num_slots,
        min(pool.pages for pool in layout.pools if not pool.group.window) * PAGE_SIZE,
        context,
        sequences(context),
        sequences(layout.max_len),
        roofline,
    )
