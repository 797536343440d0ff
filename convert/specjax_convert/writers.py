"""Writing tensors as specjax's Orbax parts or as safetensors shards. Those that are complete are kept."""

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

_PART_BYTES = 128 << 20  # A part is in memory whole.
_SHARD_BYTES = 4 << 30


def _batches(items: Iterable[tuple[Item, int]], limit: int) -> Iterator[tuple[list[Item], int]]:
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
        with ocp.Checkpointer(
            ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)
        ) as checkpointer:
            checkpointer.save(folder, leaves)
        (folder / "commit_success.txt").write_text("")  # Orbax puts this machine's path there.
    except ValueError as error:  # TensorStore's errors, such as a full disk.
        raise OSError(str(error).partition(" [")[0]) from error


def write_parts(stage: Stage, steps: Sequence[Step], advance: Advance) -> dict[str, Any]:
    """Returns the manifest's `tensors`."""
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
            results = [(step, name, array) for step, rows in batch for name, array in step.run(rows).items()]
            leaves = {f"t{index}": as_leaf(array) for index, (_, _, array) in enumerate(results)}
            _save_part(stage.folder / WEIGHTS / part, leaves)
            written = [
                (
                    name,
                    {
                        "shape": (step.source.shape[0], *array.shape[1:]) if step.source.shape else (),
                        "dtype": DTYPE_NAMES[array.dtype],
                    },
                    {"path": f"{part}/{key}", "rows": len(array), "xxh3": digest(array)},
                )
                for key, (step, name, array) in zip(leaves, results, strict=True)
            ]
            stage.record(part, stage.folder / WEIGHTS / part, json.dumps(written))
            del results, leaves
        for name, facts, chunk in json.loads(stage.note(part) or ""):
            tensors[name] = facts | {"chunks": [*tensors.get(name, {}).get("chunks", []), chunk]}
        advance(size)
    return tensors


def write_shards(stage: Stage, steps: Sequence[Step], advance: Advance) -> None:
    """safetensors' own writer needs a whole shard in memory, so this one streams the same layout."""
    shards = list(_batches(((step, step.size) for step in steps), _SHARD_BYTES))
    names = (
        [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        if shards[1:]
        else ["model.safetensors"]
    )
    for name, (batch, size) in zip(names, shards, strict=True):
        if stage.note(name) is not None:
            advance(size)
            continue
        batch.sort(key=lambda step: -DTYPES[step.dtype].itemsize)  # So that every tensor is aligned.
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for step in batch:
            header[step.name] = {
                "dtype": step.dtype,
                "shape": step.source.shape,
                "data_offsets": (end, end := end + step.size),
            }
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
