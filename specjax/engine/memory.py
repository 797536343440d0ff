"""Sizing an engine from its settings and the device's memory, before any weight is read."""

from __future__ import annotations

import logging
from dataclasses import replace

from specjax.config import EngineConfig
from specjax.decoding.state import Layout
from specjax.drafters import Drafter
from specjax.errors import DeviceError, InputError
from specjax.layers.cache import pages_for
from specjax.models import Target
from specjax_kernels import PAGE_SIZE, Backend

log = logging.getLogger("specjax")

_HOST_CACHE_BYTES = 4 << 30  # The host's memory has other uses; a GPU's is all ours.


def plan_layout(
    config: EngineConfig,
    ops: Backend,
    target: Target,
    drafter: Drafter | None,
    weights: dict[str, int],
    engines: int,
) -> Layout:
    """`weights` gives each model's bytes. `engines` share the weights, each with a cache of its own."""
    layout = _shape(config, ops, target, drafter)
    page_bytes = sum(spec.page_bytes for spec in layout.caches)
    costs = {**weights, "working memory": engines * _working_bytes(layout, target)}
    usable = int(ops.free_memory() * config.gpu_memory_utilization)
    affordable = (usable - sum(costs.values())) // engines // page_bytes - 1

    one_request = pages_for(layout.max_len)
    asked = config.num_gpu_blocks_override
    if asked is None and config.kv_cache_memory_bytes is not None:
        asked = config.kv_cache_memory_bytes // page_bytes
    # Twice what the slots can hold leaves room for prefixes that outlive their requests.
    useful = 2 * layout.num_slots * one_request
    if ops.on_host:
        useful = min(useful, max(_HOST_CACHE_BYTES // page_bytes, one_request))
    pages = min(useful, affordable) if asked is None else asked

    least = one_request if config.max_model_len else min(one_request, pages_for(1024) if asked is None else 1)
    if max(pages, least) > affordable:
        tokens = max(pages, least) * PAGE_SIZE
        costs[f"KV cache for {tokens} tokens"] = engines * max(pages, least) * page_bytes
        raise DeviceError(
            f"{config.model} needs {_size(sum(costs.values()))} of memory, but {_size(usable)} is available: "
            + ", ".join(f"{name} {_size(cost)}" for name, cost in costs.items() if cost)
            + '. Try quantization="int8" or "mxfp4", a lower max_model_len or max_num_seqs, '
            + "or a smaller model."
        )
    if pages < least:
        raise InputError(
            f"The KV cache that was asked for holds {pages * PAGE_SIZE} tokens, but one request may need "
            f"{layout.max_len}. Give it {_size(one_request * page_bytes)} ({one_request} blocks), "
            "or lower max_model_len."
        )
    max_len = min(layout.max_len, pages * PAGE_SIZE)
    if max_len < layout.max_len:
        log.warning(
            "The KV cache has room for a context of %d tokens, not the model's %d.", max_len, layout.max_len
        )
    caches = tuple(spec._replace(max_len=min(spec.max_len, max_len)) for spec in layout.caches)
    return replace(layout, caches=caches, num_pages=pages)


def _shape(config: EngineConfig, ops: Backend, target: Target, drafter: Drafter | None) -> Layout:
    """The layout, but for the number of pages."""
    spec = target.cache_spec
    if config.max_model_len and config.max_model_len > spec.max_len:
        raise InputError(
            f"max_model_len={config.max_model_len} exceeds the model's {spec.max_len}. Lower it."
        )
    caches = [spec._replace(max_len=config.max_model_len or spec.max_len)]
    depth, speculative = 0, config.speculative_config
    if drafter is not None:
        depth = (speculative and speculative.num_speculative_tokens) or drafter.default_depth
        caches += filter(None, [drafter.cache_spec])

    slots = config.max_num_seqs or (16 if ops.on_host else 256)
    tokens = config.max_num_batched_tokens or max(512 if ops.on_host else 4096, slots * (depth + 1))
    if tokens <= depth:
        raise InputError(
            f"max_num_batched_tokens={tokens} cannot verify {depth} drafts. Raise it to {depth + 1}."
        )
    layout = Layout(
        ops, tuple(caches), 0, min(slots, tokens // (depth + 1)), tokens, target.config.vocab_size, depth
    )
    if speculative is None:
        return layout
    return replace(
        layout,
        draft_method=speculative.draft_sample_method,
        rejection_method=speculative.rejection_sample_method,
    )


def _working_bytes(layout: Layout, target: Target) -> int:
    """An estimate of the slots' state and the largest round's temporaries."""
    logit_rows = 2 * layout.num_slots + 3 * layout.max_logit_rows
    if layout.draft_method == "probabilistic":
        logit_rows += layout.num_slots * layout.depth + 3 * layout.max_logit_rows
    activations = layout.max_tokens * (3 * target.config.intermediate_size + 8 * target.config.hidden_size)
    return 4 * (logit_rows * layout.vocab_size + layout.num_slots * layout.max_len + activations)


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
