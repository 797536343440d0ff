"""The answers that an engine captured in its `learn_dir`, as the learner and `specjax train` read them."""

from __future__ import annotations

import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint import Checkpoint, Tensors, tensor_shapes, writing
from specjax.config import TrainingConfig
from specjax.errors import InputError
from specjax.models import Target
from specjax.training import folders
from specjax.training.answers import wait_for_files

log = logging.getLogger("specjax")

FORMAT_VERSION, KIND = 1, "learn_dir"
TRAINING, HELD_OUT = "answers", "held-out"  # The folders of the two kinds of shards.
_FINGERPRINTED = 64  # The tensors of which a fingerprint covers a row.


class Shard(NamedTuple):
    """A file of captured answers. Its name gives its place in the order of writing, and their count."""

    number: int
    answers: int
    path: Path

    @classmethod
    def new(cls, folder: Path, number: int, answers: int) -> Shard:
        return cls(number, answers, folder / f"{number:010}-{answers}.safetensors")


def list_shards(folder: Path) -> list[Shard]:
    """The shards in a folder, oldest first."""
    names = ((re.fullmatch(r"(\d+)-(\d+)", path.stem), path) for path in folder.glob("*.safetensors"))
    return sorted(Shard(int(match[1]), int(match[2]), path) for match, path in names if match)


def count_answers(shards: Iterable[Shard]) -> int:
    return sum(shard.answers for shard in shards)


def fingerprint(tensors: Tensors, names: Iterable[str]) -> str:
    """A digest of some of the values of these tensors, which tells a model from its fine-tunes."""
    digest, present = hashlib.sha256(), sorted(tensors.keys() & set(names))
    for name in present[:: -(-len(present) // _FINGERPRINTED)]:
        first_row = slice(0, 1), *[slice(None)] * len(tensors[name].shape)
        digest.update(tensors[name].piece(first_row[: len(tensors[name].shape)]).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def describe_target(files: Checkpoint, target: Target) -> dict[str, Any]:
    """The settings by which a `learn_dir` knows its target, under whatever name that is given."""
    sizes = [getattr(target.config, key) for key in ("num_hidden_layers", "hidden_size", "vocab_size")]
    weights = fingerprint(files.tensors, tensor_shapes(target))
    return {"target": files.name, "target_sizes": sizes, "target_weights": weights}


def read_settings(folder: Path) -> dict[str, Any]:
    """What a `learn_dir` was made for."""
    try:
        settings = folders.noted(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Only its owner can read it.") from error
    if settings.get("kind") != KIND:
        raise InputError(
            f"{folder} is not a learn_dir. Give the folder that speculative_config names as that."
        )
    if settings.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder} has format_version {settings.get('format_version')}. Upgrade specjax.")
    return settings


def check_target(folder: Path, files: Checkpoint, target: Target) -> tuple[int, ...]:
    """Refuse to train on the traffic of a target of another shape, and return the taps that it has."""
    theirs, ours = read_settings(folder.expanduser()), describe_target(files, target)
    if theirs["target_sizes"] != ours["target_sizes"]:
        raise InputError(
            f"{folder} has the traffic of {theirs['target']}, not {files.name}. Give that model."
        )
    if theirs["target_weights"] != ours["target_weights"]:
        log.warning(
            f"{folder} has the traffic of {theirs['target']}, whose weights differ from those of "
            f"{files.name}. That does no harm if one is a quantised copy of the other."
        )
    return tuple(theirs["taps"])


def copy_answers(
    settings: TrainingConfig, copy: Path, say: Callable[[str], None]
) -> tuple[list[Path], list[Path]]:
    """Return the shards of `settings.traffic` to train on, and the held-out ones.

    They are copied once, since a server adds and deletes shards, and a resumed run needs the same ones.
    """
    if settings.traffic is None:
        return [], []
    source = settings.traffic.expanduser()
    if settings.process_id == 0 and not folders.is_claimed(copy):
        shards = {part: list_shards(source / part) for part in (TRAINING, HELD_OUT)}
        if not all(shards.values()):
            raise InputError(
                f"{source} has too few answers to train on some and judge on others. Serve more."
            )
        for shard in shards[TRAINING] + shards[HELD_OUT]:
            with (
                suppress(FileNotFoundError),  # The server has deleted it meanwhile.
                shard.path.open("rb") as old,
                writing(copy / shard.path.relative_to(source), private=True) as path,
                path.open("wb") as new,
            ):
                shutil.copyfileobj(old, new)
        folders.claim(copy, {})
    wait_for_files([copy / folders.RECORD], say)
    training, held_out = ([shard.path for shard in list_shards(copy / part)] for part in (TRAINING, HELD_OUT))
    return training, held_out
