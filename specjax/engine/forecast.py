"""What an engine would take and could reach, from the configs alone."""

from __future__ import annotations

from dataclasses import dataclass

from specjax.checkpoint import weight_bytes
from specjax.engine import memory
from specjax.engine.loading import Outline
from specjax.layers.cache import pages_for
from specjax_kernels import PAGE_SIZE


@dataclass(frozen=True)
class Roofline:
    """An estimate for one request: the bytes that a device must read, at its vendor's bandwidth."""

    bandwidth: float
    plain_step_ms: float
    round_ms: float | None


@dataclass(frozen=True)
class Forecast:
    """Bytes are those of one device, and counts those of one replica."""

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


def forecast(plan: Outline, context: int) -> Forecast:
    budget = plan.budget()
    layout, drafter = memory.fit(plan.config, plan.shape, budget), plan.blueprint
    context, roofline = min(context, layout.max_len), None
    if bandwidth := layout.ops.bandwidth:
        own, *others = (pages_for(context) * spec.page_bytes for spec in layout.caches)
        step, drafting = weight_bytes(plan.target.read_each_pass, plan.precision) + own, 0
        if drafter:
            drafting = weight_bytes(drafter.reads(layout.depth), drafter.precision) + sum(others)
        roofline = Roofline(
            bandwidth, 1e3 * step / bandwidth, 1e3 * (step + drafting) / bandwidth if drafter else None
        )
    owners = zip(("target", "drafter"), layout.caches, strict=False)
    return Forecast(
        budget.usable,
        budget.costs
        | {f"{name} KV cache": (layout.num_pages + 1) * spec.page_bytes for name, spec in owners},
        layout.depth,
        layout.max_len,
        layout.num_slots,
        layout.num_pages * PAGE_SIZE,
        context,
        layout.num_pages // pages_for(context),
        layout.num_pages // pages_for(layout.max_len),
        roofline,
    )
