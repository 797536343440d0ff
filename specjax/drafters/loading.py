"""From a publisher's checkpoint to an EAGLE-3, DFlash or DSpark drafter."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable

import numpy as np

from specjax.checkpoint import (
    Checkpoint,
    TensorInfo,
    Tensors,
    check_tensors,
    load_weights,
    tensor_shapes,
)
from specjax.checkpoint.pickled import list_pickled
from specjax.drafters.base import Drafter, DrafterSpec, Setup
from specjax.drafters.dflash import DFlash
from specjax.drafters.dspark import DSpark
from specjax.drafters.eagle3 import Eagle3
from specjax.drafters.formats.reading import (
    DrafterConfig,
    fit_to_target,
    read_config,
    with_target_conventions,
)
from specjax.drafters.tapped import Extras, Tapped
from specjax.errors import CheckpointError, InputError
from specjax.layers.basic import Scope, Vocabulary

log = logging.getLogger("specjax")

CLASSES: dict[str, Callable[[DrafterConfig, Scope, Extras], Tapped]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    "dspark": DSpark,
}
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
SPARE = r"d2t|t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq"  # Training's, or derived.


def speculators_name(name: str) -> str:
    return re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))


def drafter_tensors(checkpoint: Checkpoint) -> Tensors:
    """Under the names that speculators uses."""
    return {speculators_name(name): info for name, info in checkpoint.tensors_of_either_format().items()}


def reduced_vocabulary(name: str, config: DrafterConfig, tensors: Tensors) -> np.ndarray | None:
    """The target's id for each row of the head, or None if the head has them all, in order."""
    rows, vocab = config.head_rows, config.body.vocab_size
    if "d2t" not in tensors:
        if rows < vocab:
            raise CheckpointError(f"{name} has draft_vocab_size {rows} but no d2t tensor. Download it again.")
        return None
    offsets = tensors["d2t"].read()
    ids = np.arange(offsets.size) + offsets.ravel().astype(np.int64)
    if offsets.shape != (rows,) or len(np.unique(ids)) < rows or ids.min() < 0 or ids.max() >= vocab:
        raise CheckpointError(
            f"d2t of {name} should hold {rows} offsets to distinct ids below {vocab}. Download it again."
        )
    return ids.astype(np.int32) if rows < vocab or offsets.any() else None


def read_table(checkpoint: Checkpoint, table: Vocabulary, rows: np.ndarray | None = None) -> np.ndarray:
    """A target's embedding or head, which is not loaded yet, from its files."""
    [name] = tensor_shapes(table)
    check_tensors(table, checkpoint.name, checkpoint.tensors, spare=".*")
    whole = checkpoint.tensors[name].read()
    return whole if rows is None else whole[rows]


def _mask_embedding(checkpoint: Checkpoint, config: DrafterConfig) -> np.ndarray | None:
    if config.block_drafts is None or not (path := checkpoint.optional_file("mask_embedding.pt")):
        return None
    found, width = [info.read() for info in list_pickled(path).values()], config.body.hidden_size
    if [vector.size for vector in found] != [width]:
        raise CheckpointError(f"{path} should hold one vector of {width} numbers. Download it again.")
    return found[0].astype(np.float32).reshape(width)


def _check_settings(setup: Setup, name: str, config: DrafterConfig) -> None:
    given, trained = setup.config, config.block_drafts
    # DeepSpec's DFlash is a DSpark without heads, and vLLM runs it as one.
    if given.method not in (None, config.method) and (given.method, config.method) != ("dspark", "dflash"):
        raise InputError(f'{name} is a drafter for {config.method}, not {given.method}. Leave "method" out.')
    if trained and (given.num_speculative_tokens or 0) > trained:
        log.warning(
            "%s was trained to draft %d tokens, so with num_speculative_tokens=%d the later ones will rarely "
            "be accepted.",
            name,
            trained,
            given.num_speculative_tokens,
        )


def prepare(setup: Setup) -> DrafterSpec:
    given, target = setup.config, setup.target
    if given.model is None:
        raise InputError(f'The {given.method} method needs a "model": a drafter trained for this target.')
    checkpoint = setup.open(given.model)
    name = checkpoint.name
    config = fit_to_target(name, read_config(checkpoint), target.config)
    _check_settings(setup, name, config)

    tensors = drafter_tensors(checkpoint)
    if "dflash_config" in checkpoint.config:
        config = with_target_conventions(config, target)
    return build_spec(setup, checkpoint, config, tensors, functools.partial(CLASSES[config.method], config))


def build_spec(
    setup: Setup,
    checkpoint: Checkpoint,
    config: DrafterConfig,
    tensors: Tensors,
    make: Callable[[Scope, Extras], Tapped],
    spare: str = "",
) -> DrafterSpec:
    """Settle which tables the drafter borrows, and check its tensors."""
    given, target, name, spare = setup.config, setup.target, checkpoint.name, f"{SPARE}|{spare}"
    if checkpoint.dummy:  # From the config alone: it borrows whatever it can.
        ids = (
            np.arange(config.head_rows, dtype=np.int32) if config.head_rows < config.body.vocab_size else None
        )
    else:
        ids = reduced_vocabulary(name, config, tensors)
    if ids is not None and HEAD not in tensors and not checkpoint.dummy:
        shape = len(ids), target.config.hidden_size
        tensors[HEAD] = TensorInfo(shape, "F32", lambda: read_table(setup.files, target.tables.head, ids))
    extras = Extras(
        max_len=min(target.cache_spec.max_len, given.max_model_len or target.cache_spec.max_len),
        target_layers=target.config.num_hidden_layers,
        token_ids=ids,
        mask_embedding=_mask_embedding(checkpoint, config),
        top_k=given.dspark_draft_topk,
    )
    precision = setup.precision(setup.files.dtype, checkpoint)
    scope = setup.scope(precision, config.body.parallel_sizes)
    narrower = config.body.hidden_size != target.config.hidden_size  # Then it has nothing to borrow.

    def build() -> Tapped:
        owns = extras._replace(
            own_embedding=narrower or EMBEDDING in tensors,
            own_head=narrower or ids is not None or HEAD in tensors,
        )
        return make(scope, owns)

    def load() -> Drafter:
        for tensor, table in zip((EMBEDDING, HEAD), target.tables, strict=True):
            same_shape = tensor in tensors and [tensors[tensor].shape] == list(tensor_shapes(table).values())
            if same_shape and np.array_equal(tensors[tensor].read(), read_table(setup.files, table)):
                del tensors[tensor]  # A frozen copy need not take memory twice.
        module = build()
        found = checkpoint.tensors_for(module) if checkpoint.dummy else tensors
        return load_weights(module, name, found, setup.ops, precision, spare, setup.placement)

    drafter = build()
    if not checkpoint.dummy:
        check_tensors(drafter, name, tensors, spare)
    return DrafterSpec(
        drafter,
        load,
        precision,
        lambda num_drafts: drafter.reads(target.tables, num_drafts),
        config.block_drafts,
    )
