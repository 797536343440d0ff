"""Sizing an engine from its settings and its devices' memory. All sizes in bytes are those on one device."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from specjax.config import EngineConfig, SpeculativeConfig
from specjax.decoding.state import DraftPolicy, Layout
from specjax.drafters import DrafterSpec
from specjax.errors import DeviceError, InputError
from specjax.layers.cache_spec import pages_for
from specjax.layers.latent import LatentConfig
from specjax.models import Target
from specjax_kernels import PAGE_SIZE, Backend, Placement

_HOST_CACHE_BYTES = 4 << 30  # The host's memory has other uses, whereas a GPU's is all for the engine.
_SLACK = 0.02  # This share of the usable memory is left for fragments and the compiler's autotuning.
_MOST_DRAFTS = 15  # The limit of automatic N. Only a long match or a very sure drafter gets that far.


class MemoryBudget(NamedTuple):
    """The memory that a device can use, and what the engines on it need besides their pages."""

    usable: int
    weights: dict[str, int]
    working: Callable[[Layout], int]  # The requests' state and the largest round's temporaries.
    engines: int = 1
    learning: int = 0  # What a drafter that learns needs in the engine's process.

    def costs(self, layout: Layout) -> dict[str, int]:
        """Return the bytes of everything but the pages, by name."""
        recurrent = {"recurrent state": self.engines * layout.state_bytes} if layout.state_bytes else {}
        learning = {"learning": self.learning} if self.learning else {}
        return {
            **self.weights,
            "working memory": self.engines * self.working(layout),
            **recurrent,
            **learning,
        }

    def left(self, layout: Layout) -> int:
        """Return the bytes that are left for the pages of each engine."""
        return (int(self.usable * (1 - _SLACK)) - sum(self.costs(layout).values())) // self.engines

    def affordable_pages(self, layout: Layout) -> int:
        pages = _pages_within(layout, self.left(layout) - sum(pool.page_bytes for pool in layout.pools))
        # The count is compiled in, so a little more or less free memory should not change it.
        return pages - pages % (1 << max(pages.bit_length() - 6, 0))


def _bytes_for(layout: Layout, pages: int) -> int:
    return sum(pool.pages * pool.page_bytes for pool in replace(layout, num_pages=pages).pools)


def _pages_within(layout: Layout, size: int) -> int:
    return bisect.bisect_right(range(1, 2**31), size, key=lambda pages: _bytes_for(layout, pages))


def _asked_pages(config: EngineConfig, layout: Layout) -> int | None:
    if config.num_gpu_blocks_override is None and config.kv_cache_memory_bytes is not None:
        return _pages_within(layout, config.kv_cache_memory_bytes)
    return config.num_gpu_blocks_override


def _with_slots(layout: Layout, slots: int) -> Layout:
    return replace(layout, num_slots=slots, num_snapshots=layout.num_snapshots and max(slots // 2, 2))


def is_tight(config: EngineConfig, layout: Layout, budget: MemoryBudget) -> bool:
    """Return whether memory limits the cache's size, or would do so if the estimate were far too low."""
    cautious = budget._replace(working=lambda layout: 4 * budget.working(layout))
    return (
        _asked_pages(config, layout) is None and cautious.affordable_pages(layout) <= 1.1 * layout.num_pages
    )


def fit(config: EngineConfig, layout: Layout, budget: MemoryBudget) -> Layout:
    """Give `layout` its number of pages. Unless the user set the context length, it shrinks to fit them."""
    # Unless the user set the slots, their recurrent state may take at most as much as is left for pages.
    while (
        not config.max_num_seqs and layout.num_slots > 1 and layout.state_bytes > max(budget.left(layout), 0)
    ):
        layout = _with_slots(layout, layout.num_slots // 2)
    one_request = pages_for(layout.max_len)
    affordable, asked = budget.affordable_pages(layout), _asked_pages(config, layout)
    # Twice what the slots can hold leaves room for prefixes that outlive their requests.
    useful = 2 * layout.num_slots * one_request
    if layout.ops.on_host:
        useful = min(useful, max(_pages_within(layout, _HOST_CACHE_BYTES), one_request))
    pages = min(useful, affordable) if asked is None else asked

    least = one_request if config.max_model_len else min(one_request, pages_for(1024) if asked is None else 1)
    if (needed := max(pages, least)) > affordable:
        costs = budget.costs(layout) | {
            f"KV cache for {needed * PAGE_SIZE} tokens": budget.engines * _bytes_for(layout, needed)
        }
        each = " on each device" * (config.tensor_parallel_size * config.data_parallel_size > 1)
        raise DeviceError(
            f"{config.model} needs {describe_size(sum(costs.values()))} of memory{each}, but "
            f"{describe_size(budget.usable * (1 - _SLACK))} is available: "
            + ", ".join(f"{name} {describe_size(cost)}" for name, cost in costs.items() if cost)
            + '. Lower max_model_len, max_num_seqs or a cache size that you set, or try quantization="int8" '
            + 'or "mxfp4", kv_cache_dtype="fp8", a higher tensor_parallel_size or a smaller model.'
        )
    if pages < least:
        raise InputError(
            f"The KV cache that was asked for holds {pages * PAGE_SIZE} tokens, but one request may need "
            f"{layout.max_len}. Give it {describe_size(_bytes_for(layout, one_request))} "
            f"({one_request} blocks), or lower max_model_len."
        )
    caches = tuple(
        spec._replace(max_len=min(spec.max_len, layout.max_len, pages * PAGE_SIZE)) for spec in layout.caches
    )
    return replace(layout, caches=caches, num_pages=pages)


def initial_layout(
    config: EngineConfig, ops: Backend, placement: Placement, target: Target, drafter_spec: DrafterSpec | None
) -> Layout:
    """Return the layout that the settings ask for. `fit` then adds the number of pages."""
    spec = target.cache_spec
    if config.max_model_len and config.max_model_len > spec.max_len:
        raise InputError(
            f"max_model_len={config.max_model_len} exceeds the model's {spec.max_len}. Lower it."
        )
    caches = [spec._replace(max_len=config.max_model_len or spec.max_len)]
    max_drafts, speculative = 0, config.speculative_config
    if drafter_spec is not None:
        max_drafts = _default_drafts(speculative, drafter_spec.drafter.default_drafts)
        caches += filter(None, [drafter_spec.drafter.cache_spec])

    slots = config.max_num_seqs or (16 if ops.on_host else 256)
    tokens = config.max_num_batched_tokens or max(512 if ops.on_host else 4096, slots * (max_drafts + 1))
    if tokens <= max_drafts:
        raise InputError(
            f"max_num_batched_tokens={tokens} cannot verify {max_drafts} drafts. "
            f"Raise it to {max_drafts + 1}."
        )
    slots = min(slots, tokens // (max_drafts + 1))
    layout = Layout(ops, placement, tuple(caches), 0, slots, tokens, target.config.vocab_size, max_drafts)
    if config.enable_prefix_caching and any(cache.recurrence for cache in caches):
        layout = _with_slots(replace(layout, num_snapshots=1), slots)
    if speculative is None or drafter_spec is None:
        return layout
    if speculative.learn_dir and drafter_spec.versions:
        layout = replace(layout, captured_taps=drafter_spec.versions.taps)
    return _with_drafter(layout, speculative, drafter_spec)


def _with_drafter(layout: Layout, config: SpeculativeConfig, spec: DrafterSpec) -> Layout:
    """Add the draft policy. With automatic N, the layout's N becomes the default, and the most is raised."""
    num_drafts, block, own_caches = layout.max_drafts, spec.block_drafts, layout.caches[1:]
    may_pause = config.automatic or (spec.catches_up and bool(config.num_speculative_tokens_per_batch_size))
    # Pages behind a window and snapshots of recurrent state cannot wait for a drafter that lags.
    keeps_all = not any(own.recurrence or any(group.window for group in own.groups) for own in own_caches)
    policy = DraftPolicy(
        draft_method=config.draft_sample_method,
        rejection_method=config.rejection_sample_method,
        synthetic_rates=config.synthetic_rates(num_drafts),
        automatic=config.automatic,
        adaptive=config.automatic or config.enable_adaptive_verification,
        stepwise=block is None,
        lookup=spec.lookup,
        lags=may_pause and keeps_all and bool(own_caches),
        catches_up=spec.catches_up,
    )
    if not config.automatic:
        return replace(layout, policy=policy, block_drafts=0 if block == 0 else None)
    if block is None and policy.draft_method == "probabilistic":
        block = num_drafts  # Rejection sampling keeps a whole distribution for each of the drafter's tokens.
    most = (
        max(min(_MOST_DRAFTS, layout.max_tokens - 1), num_drafts)
        if spec.lookup or block is None
        else num_drafts
    )
    return replace(layout, policy=policy, max_drafts=most, default_drafts=num_drafts, block_drafts=block)


def _default_drafts(config: SpeculativeConfig | None, default: int) -> int:
    if config is None:
        return default
    scheduled = [max(count, 1) for _, _, count in config.num_speculative_tokens_per_batch_size or ()]
    return config.num_speculative_tokens or max(scheduled, default=default)


def estimate_working_bytes(layout: Layout, target: Target) -> int:
    """Estimate the requests' state and the largest round's temporary arrays, without compiling."""
    logit_rows = 2 * layout.num_slots + 3 * layout.max_logit_rows // layout.sampling_split.count
    if layout.policy.draft_method == "probabilistic":
        logit_rows += layout.num_slots * layout.max_drafter_drafts + 3 * layout.max_logit_rows
    inner = 3 * target.config.intermediate_size // layout.placement.split.count
    if getattr(config := target.config, "num_experts", 0):  # Each choice of an expert is a row.
        inner += config.num_experts_per_tok * (2 * config.hidden_size + 3 * config.moe_intermediate_size)
    activations = layout.max_tokens * (inner + 8 * target.config.hidden_size)
    per_slot = layout.max_len + (layout.max_drafts + 1) * layout.vocab_size // 32
    total = 4 * (logit_rows * layout.vocab_size + layout.num_slots * per_slot + activations)
    if isinstance(config, LatentConfig):  # Expanded heads and an indexer's scores grow with the context.
        sizes = layout.max_tokens, layout.max_len, target.activation_dtype.itemsize
        total += config.attention_bytes(layout.ops, layout.placement.split.count, *sizes)
    return total


def held_capture_bytes(layout: Layout, target: Target) -> int:
    """The most memory for captured states that are waiting to be copied from the device."""
    largest = 2 * layout.max_tokens * len(layout.captured_taps) * target.config.hidden_size
    return max(4 * largest, 64 << 20)


def describe_size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
