"""Writing a drafter in speculators' or Z-Lab's layout."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from specjax.checkpoint import Checkpoint, writing
from specjax.drafters.loading import EMBEDDING, HEAD, drafter_tensors, read_table, reduced_vocabulary
from specjax.drafters.published import FORMAT_KEY, FORMAT_VERSION, DrafterConfig, fit_to_target, read_config
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.models import Target, build_model
from specjax_kernels import Backend

Arrays = dict[str, np.ndarray]


def vocabulary_maps(ids: np.ndarray | None, vocab: int) -> Arrays:
    if ids is None:
        return {}
    return {"d2t": ids.astype(np.int64) - np.arange(len(ids)), "t2d": np.isin(np.arange(vocab), ids)}


def borrowed_tensors(
    config: DrafterConfig, ids: np.ndarray | None, files: Checkpoint, target: Target
) -> Arrays:
    """The target's tensors that speculators writes into a drafter's file."""
    chain, tensors = config.trained_depth is None, {}
    if chain:
        tensors[EMBEDDING] = read_table(files, target.tables.embedding)
    if chain or ids is not None:
        tensors[HEAD] = read_table(files, target.tables.head, ids)
    return tensors


def zlab_config(raw: dict[str, Any], config: DrafterConfig, target: Target) -> dict[str, Any]:
    causal = {mask.causal for mask in config.masks}
    by_type = all(mask.causal == (mask.window is not None) for mask in config.masks)
    lacks = {
        f"the method {config.method}": config.method != "dflash",
        "sample_from_anchor": config.sample_from_anchor,
        "a reduced vocabulary": config.head_rows < config.body.vocab_size,
        "the last layer's output as a tap": target.config.num_hidden_layers in (config.taps or ()),
        "this mix of masks": not by_type and len(causal) > 1,
    }
    for what in filter(lacks.__getitem__, lacks):
        raise InputError(f"Z-Lab's layout cannot express {what}. Use the speculators layout.")
    return {
        "architectures": ["DFlashDraftModel"],
        FORMAT_KEY: FORMAT_VERSION,
        **raw["transformer_layer_config"],
        "model_type": "qwen3",
        "block_size": config.block_size,
        "num_target_layers": target.config.num_hidden_layers,
        "dflash_config": {
            "mask_token_id": config.mask_token_id,
            "target_layer_ids": [tap - 1 for tap in config.taps or ()],
        },
        **({} if by_type else {"is_causal": causal.pop()}),
    }


LAYOUTS: dict[str, Callable[[dict[str, Any], DrafterConfig, Target], dict[str, Any]]] = {
    "speculators": lambda raw, config, target: raw,
    "zlab": zlab_config,
}


def write_drafter(folder: Path, raw: dict[str, Any], tensors: Arrays, card: str | None) -> None:
    """The config comes last, so a folder that has one is whole."""
    with writing(folder / "model.safetensors") as path:
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, {"format": "pt"}
        )
    if card is not None:
        with writing(folder / "README.md") as path:
            path.write_text(card, encoding="utf-8")
    with writing(folder / "config.json") as path:
        path.write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def check_unused(folder: Path) -> None:
    if folder.is_file() or any(
        (folder / name).exists() for name in ("config.json", "model.safetensors", "README.md")
    ):
        raise InputError(
            f"Writing to {folder} would overwrite what is there. Choose another folder, or empty it."
        )


def export(source: str, out: Path, layout: str, target_name: str | None) -> None:
    """Write a speculators drafter again, with the tensors that it left to its target."""
    if layout not in LAYOUTS:
        raise InputError(f"Unknown layout {layout!r}. Choose from: {', '.join(LAYOUTS)}.")
    check_unused(out)
    checkpoint = Checkpoint.open(source)
    if not checkpoint.config.get("speculators_model_type"):
        raise InputError(f"{source} is not a drafter in the speculators layout, the only kind that converts.")
    config = read_config(checkpoint)
    if not (target_name := target_name or config.target_name):
        raise InputError(f"{source} does not name its target. Give --target.")
    files = Checkpoint.open(target_name)
    target = build_model(files, Scope(Backend(), files.dtype))
    config = fit_to_target(source, config, target.config)
    raw = LAYOUTS[layout](checkpoint.config, config, target)

    found = drafter_tensors(checkpoint)
    tensors = {name: info.read() for name, info in found.items()}
    ids = reduced_vocabulary(source, config, found)
    tensors = borrowed_tensors(config, ids, files, target) | tensors
    for name, table in zip((EMBEDDING, HEAD), target.tables, strict=True):
        if (
            layout == "zlab"
            and name in tensors
            and not np.array_equal(tensors.pop(name), read_table(files, table))
        ):
            raise InputError(
                f"Z-Lab's layout cannot express a {name} of its own. Use the speculators layout."
            )
    card = checkpoint.optional_file("README.md")
    write_drafter(out, raw, tensors, card.read_text("utf-8", "replace") if card else None)
