"""Making and loading further versions of a drafter, which differ only in their weights' values."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from specjax.checkpoint import Checkpoint, Tensors
from specjax.checkpoint import writing as writing_file
from specjax.checkpoint.cache_scales import is_cache_scale
from specjax.checkpoint.tensors import DTYPES
from specjax.drafters.base import Drafter
from specjax.drafters.formats import writing
from specjax.drafters.formats.reading import (
    EMBEDDING,
    FORMAT_KEY,
    FORMAT_VERSION,
    HEAD,
    MASK_FILE,
    Arrays,
    DrafterConfig,
)
from specjax.drafters.tapped import Extras, Tapped
from specjax.layers.basic import Scope

_QUANTISATION_KEYS = "quantization_config", "compression_config"


class FileLayout(NamedTuple):
    """How a drafter's checkpoint is read, and how one like it is written."""

    config_json: dict[str, Any]  # The config of a folder that holds this drafter alone.
    tensors_of: Callable[[Checkpoint], Tensors]  # Lists a checkpoint's tensors under the module's names.
    stored_names: Mapping[str, str]  # The name in the file of each tensor, where the module has another.


class Versions(NamedTuple):
    """What is needed to train a served drafter further, and to serve the result in its place."""

    original: Checkpoint
    config: DrafterConfig
    layout: FileLayout
    make: Callable[[Scope, Extras], Tapped]
    taps: tuple[int, ...]  # The states that it reads, with `FINAL` for the one after the final norm.
    load: Callable[[Checkpoint], Drafter]  # Loads any version in the formats that the original is served in.

    def write(
        self, folder: Path, base: Checkpoint, trained: Arrays, ids: np.ndarray | None, card: str
    ) -> None:
        """Write a version in the original's layout, unquantised.

        It has the `trained` weights, and a head that scores the tokens `ids`. Whatever else the drafter needs
        comes from the version `base`, from which it was trained.
        """
        found = self.layout.tensors_of(base)
        tensors = {
            name: info.read()
            for name, info in found.items()
            if name in (EMBEDDING, HEAD) or is_cache_scale(name)
        }
        for name, values in trained.items():
            kept = name in found and not found[name].format
            tensors[name] = values.astype(DTYPES[found[name].dtype] if kept else ml_dtypes.bfloat16)
        tensors |= writing.vocabulary_maps(ids, self.config.body.vocab_size)
        if mask := base.optional_file(MASK_FILE):
            with writing_file(folder / MASK_FILE) as path:
                shutil.copyfile(mask, path)
        raw = {key: value for key, value in self.layout.config_json.items() if key not in _QUANTISATION_KEYS}
        stored = {self.layout.stored_names.get(name, name): values for name, values in tensors.items()}
        writing.write_drafter(folder, raw | {FORMAT_KEY: FORMAT_VERSION}, stored, card)
