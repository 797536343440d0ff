"""Writing tensors as specjax's Orbax parts or as safetensors shards.

A part is one small Orbax checkpoint within a converted folder. A resumed conversion keeps the parts and
shards that are complete.
"""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from specjax.checkpoint.converted import WEIGHTS, as_leaf, digest
from specjax.checkpoint.tensors import DTYPE_NAMES, DTYPES
from specjax_convert.staging import Stage
from specjax_convert.steps import Step

Advance = Callable[[int], None]
Item = TypeVar("Item")

_PART_BYTES = 128 << 20  # A whole part is in memory while it is written.
_SHARD_BYTES = 4 << 30


def _batches(items: Iterable[tuple[Item, int]], limit: int) -> Iterator[tuple[list[Item], int]]:
    """Group sized items, in order, into batches of at most `limit`. A larger item gets a batch to itself."""
    batch: list[Item] = []
    total = 0
    for item, size in items:
        if batch and total + size > limit:
            yield batch, total
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch, total


def _save_part(folder: Path, leaves: dict[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)
    for leftover in folder.parent.glob(f"{folder.name}*"):
        shutil.rmtree(leftover)
    try:
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, leaves)
        (folder / "commit_success.txt").write_text("")  # Orbax puts this machine's path there.
    except ValueError as error:  # TensorStore reports its failures this way, such as a full disk.
        raise OSError(str(error).partition(" [")[0]) from error


def _convert_part(folder: Path, batch: list[tuple[Step, range]]) -> list[Any]:
    """Convert and save one part. For each chunk, return its tensor's name, shape and dtype, and its place."""
    leaves: dict[str, np.ndarray] = {}
    written = []
    for step, rows in batch:
        for name, array in step.run(rows).items():
            leaves[key := f"t{len(leaves)}"] = as_leaf(array)
            shape = (step.source.shape[0], *array.shape[1:]) if step.source.shape else ()
            chunk = {"path": f"{folder.name}/{key}", "rows": len(array), "xxh3": digest(array)}
            written.append((name, {"shape": shape, "dtype": DTYPE_NAMES[array.dtype]}, chunk))
    _save_part(folder, leaves)
    return written


def write_parts(stage: Stage, steps: Sequence[Step], advance: Advance) -> dict[str, Any]:
    """Write the tensors as Orbax parts, and return the manifest's `tensors` entry."""
    tensors: dict[str, Any] = {
        step.name: {"shape": step.source.shape, "dtype": step.dtype, "chunks": []} for step in steps
    }
    chunks = (
        ((step, rows), step.size * len(rows) // (step.source.shape or [1])[0])
        for step in steps
        for rows in step.chunks()
    )
    for number, (batch, size) in enumerate(_batches(chunks, _PART_BYTES)):
        part = f"{number:05}"
        if stage.note(part) is None:
            written = _convert_part(stage.folder / WEIGHTS / part, batch)
            stage.record(part, stage.folder / WEIGHTS / part, json.dumps(written))
        for name, facts, chunk in json.loads(stage.note(part) or ""):
            tensors[name] = facts | {"chunks": [*tensors.get(name, {}).get("chunks", []), chunk]}
        advance(size)
    return tensors


def write_shards(stage: Stage, steps: Sequence[Step], advance: Advance) -> None:
    """Write the tensors as safetensors shards, with an index if there are several.

    The safetensors library needs a whole shard in memory, so this function streams the same format itself.
    """
    shards = list(_batches(((step, step.size) for step in steps), _SHARD_BYTES))
    numbered = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    names = numbered if len(shards) > 1 else ["model.safetensors"]
    for name, (batch, size) in zip(names, shards, strict=True):
        if stage.note(name) is not None:
            advance(size)
            continue
        batch.sort(key=lambda step: -DTYPES[step.dtype].itemsize)  # This keeps every tensor aligned.
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for step in batch:
            offsets = end, (end := end + step.size)
            header[step.name] = {"dtype": step.dtype, "shape": step.source.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (stage.folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for step, rows in [(each, rows) for each in batch for rows in each.chunks()]:
                advance(file.write(np.ascontiguousarray(step.run(rows)[step.name]).view(np.uint8).data))
        stage.record(name, stage.folder / name)
    if shards[1:]:
        places = {step.name: name for name, (batch, _) in zip(names, shards, strict=True) for step in batch}
        index = {"metadata": {"total_size": sum(size for _, size in shards)}, "weight_map": places}
        (stage.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
