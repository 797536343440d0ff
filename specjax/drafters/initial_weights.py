"""A drafter that is about to be trained: its module, its config, and what it inherits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint import Checkpoint, Tensors, tensor_shapes
from specjax.config import TrainingConfig
from specjax.drafters import mtp
from specjax.drafters.formats import writing
from specjax.drafters.formats.reading import fit_to_target, parse_config, read_config
from specjax.drafters.formats.writing import Arrays
from specjax.drafters.loading import CLASSES, EMBEDDING, HEAD, drafter_tensors
from specjax.drafters.losses import find_recipe, new_config
from specjax.drafters.tapped import Extras, Tapped
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.models import Target


class InitialDrafter(NamedTuple):
    drafter: Tapped  # With placeholders, and with its own embedding and head.
    published: dict[str, Any]
    source: str | None  # Of the tensors that it inherits.
    inherited: Arrays
    finish: Callable[
        [Arrays, np.ndarray | None], Arrays
    ]  # From the weights and the head's ids, to its file's tensors.
    fine_tunes: bool = False  # Whether it starts from a layer that its target was released with.


def initial_drafter(
    settings: TrainingConfig, files: Checkpoint, target: Target, scope: Scope, max_len: int, unused_token: int
) -> InitialDrafter:
    num_layers, name = target.config.num_hidden_layers, str(settings.out.expanduser())
    extras = Extras(max_len, num_layers, own_embedding=True, own_head=True)
    if settings.method == "mtp":
        return _initial_mtp(settings, files, target, scope, extras)
    taps = sorted(
        set(settings.taps or [0, (num_layers + 2) // 4, num_layers * 3 // 5, max(num_layers - 2, 0)])
    )
    raw = new_config(settings, target.config, files.config.get("architectures"), taps, unused_token)
    config = fit_to_target(name, parse_config(name, raw, settings.method), target.config)
    published = (
        raw if settings.format == "speculators" else writing.config_in(settings.format, config, target)
    )
    drafter, inherited = CLASSES[config.method](config, scope, extras), {}
    if settings.init:
        checkpoint = Checkpoint.open(settings.init)
        if (
            theirs := fit_to_target(settings.init, read_config(checkpoint), target.config).taps
        ) != drafter.taps:
            raise InputError(
                f"{settings.init} reads the taps {theirs}, not {drafter.taps}. Give the same --taps."
            )
        inherited = _fitting(drafter_tensors(checkpoint), drafter)

    def finish(weights: Arrays, ids: np.ndarray | None) -> Arrays:
        borrowed = {} if settings.slim else writing.borrowed_tensors(config, ids, files, target)
        return weights | {name: info.read() for name, info in borrowed.items()}

    return InitialDrafter(drafter, published, settings.init, inherited, finish)


def _fitting(tensors: Tensors, drafter: Tapped) -> Arrays:
    """Those that fit by name and shape."""
    shapes = tensor_shapes(drafter)
    return {
        name: info.read().astype(np.float32)
        for name, info in tensors.items()
        if shapes.get(name) == info.shape and name not in (EMBEDDING, HEAD)
    }


def _initial_mtp(
    settings: TrainingConfig, files: Checkpoint, target: Target, scope: Scope, extras: Extras
) -> InitialDrafter:
    """It is trained with plain norms, whatever form its family stores them in."""
    if not mtp.suits(target):
        raise InputError(
            f"specjax has no MTP layer for the family of {files.name}. Train eagle3, dflash or dspark."
        )
    for name, given in (
        ("taps", settings.taps),
        ("drafter_config", settings.drafter_config),
        ("format", settings.format == "zlab"),
    ):
        if given:
            raise InputError(f"An MTP layer has the target's shape and reads its final state. Remove {name}.")
    vocab = target.config.vocab_size
    raw = mtp.new_config(
        settings.model,
        target,
        find_recipe(settings).num_drafts,
        min(settings.draft_vocab_size or vocab, vocab),
    )
    drafter = mtp.Mtp(mtp.read_config(files.name, raw, target), scope, extras, target)
    source = Checkpoint.open(settings.init) if settings.init else files

    def shifted(weights: Arrays, step: int) -> Arrays:
        return {
            name: x + step if "norm" in name and target.centred_norms else x for name, x in weights.items()
        }

    inherited = shifted(_fitting(mtp.layer_tensors(source, target), drafter), 1)
    origin = source.name if inherited or settings.init else None
    return InitialDrafter(
        drafter,
        raw,
        origin,
        inherited,
        lambda weights, ids: shifted(weights, -1),
        bool(inherited) and source is files,
    )
