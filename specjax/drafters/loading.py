"""Loading a `Tapped` drafter, which borrows the target's embedding and head wherever it can."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from specjax.checkpoint import (
    Checkpoint,
    Precision,
    TensorInfo,
    check_tensors,
    load_weights,
    tensor_shapes,
)
from specjax.checkpoint.declared import Packing
from specjax.checkpoint.placeholders import placeholders
from specjax.drafters.base import Drafter, DrafterSpec, Setup
from specjax.drafters.formats import reading
from specjax.drafters.formats.reading import EMBEDDING, HEAD, DrafterConfig, read_table
from specjax.drafters.tapped import Extras, Tapped
from specjax.drafters.versions import FileLayout, Versions
from specjax.layers.basic import Scope
from specjax.models import FINAL
from specjax_kernels import stored_bytes


def _copy_pays(setup: Setup) -> bool:
    """Whether `draft_lm_head_quantization` asks for a head that is clearly smaller than the target's."""
    if (format := setup.config.draft_lm_head_quantization) is None:
        return False
    [head] = placeholders(setup.target.tables.head)
    precision = Precision(setup.target_scope.dtype, setup.engine.quantization, setup.files.packing)
    return stored_bytes(head.shape, format) < 0.9 * precision.bytes(head)


def build_spec(
    setup: Setup,
    checkpoint: Checkpoint,
    config: DrafterConfig,
    layout: FileLayout,
    make: Callable[[Scope, Extras], Tapped],
    spare: str = "",
    packing: Packing | None = None,
) -> DrafterSpec:
    """Decide which tables the drafter borrows, check its tensors, and return the spec that loads it.

    `make` builds the module. `spare` is a pattern for further tensors that the checkpoint may hold and the
    module not use. `packing` gives formats to quantise the tensors to, in place of the checkpoint's own.
    """
    given, target, name, spare = setup.config, setup.target, checkpoint.name, f"{reading.SPARE}|{spare}"
    stored = layout.tensors_of(checkpoint)
    tensors = dict(stored)
    if not checkpoint.dummy:
        ids = reading.reduced_vocabulary(name, config, tensors)
    else:  # There is only the config, so the drafter borrows whatever it can.
        is_reduced = config.head_rows < config.body.vocab_size
        ids = np.arange(config.head_rows, dtype=np.int32) if is_reduced else None
    head_format = given.draft_lm_head_quantization
    copies_head = _copy_pays(setup)
    if (ids is not None or copies_head) and HEAD not in tensors and not checkpoint.dummy:
        shape = config.head_rows, target.config.hidden_size
        tensors[HEAD] = TensorInfo(shape, "F32", lambda: read_table(setup.files, target.tables.head, ids))
    max_len = min(target.cache_spec.max_len, given.max_model_len or target.cache_spec.max_len)
    precision = setup.precision(setup.files.dtype, checkpoint)
    precision = precision._replace(packing=packing or precision.packing)
    scope = setup.scope(precision, config.body.parallel_sizes)
    borrows = config.body.hidden_size == target.config.hidden_size  # Tables of another width are of no use.

    def build() -> Tapped:
        own_embedding = not borrows or EMBEDDING in tensors
        own_head = not borrows or ids is not None or HEAD in tensors or copies_head
        layers = target.config.num_hidden_layers
        extras = Extras(max_len, layers, own_embedding, own_head, ids, checkpoint, given, head_format)
        return make(scope, extras)

    def load() -> Drafter:
        for tensor, table in zip([EMBEDDING] + [HEAD] * (not copies_head), target.tables, strict=False):
            same_shape = tensor in tensors and [tensors[tensor].shape] == list(tensor_shapes(table).values())
            if same_shape and np.array_equal(tensors[tensor].read(), read_table(setup.files, table)):
                del tensors[tensor]  # It is a copy of the target's table, which the drafter can borrow.
        module = build()
        found = checkpoint.tensors_for(module) if checkpoint.dummy else tensors
        return load_weights(module, name, found, setup.ops, precision, spare, setup.placement)

    def load_version(files: Checkpoint) -> Drafter:
        formats = {key: info.format for key, info in stored.items() if info.format}
        served = formats.get if formats else precision.packing
        return build_spec(setup, files, config, layout, make, spare, served).load()

    drafter = build()
    if not checkpoint.dummy:
        check_tensors(drafter, name, tensors, spare)
    taps = tuple(FINAL if tap == drafter.normed_tap else tap for tap in drafter.taps)
    versions = Versions(checkpoint, config, layout, make, taps, load_version)
    reads = partial(drafter.reads, target.tables)
    return DrafterSpec(drafter, load, precision, reads, config.block_drafts, versions=versions)
