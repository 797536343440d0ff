"""The captured answers on their way to the disk and on it, within a bound in both places."""

from __future__ import annotations

import logging
import random
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from specjax.checkpoint import writing
from specjax.errors import InputError
from specjax.training.answers import shard_tensors
from specjax.training.recorder import Answer
from specjax.training.traffic import HELD_OUT, TRAINING, Shard, list_shards

log = logging.getLogger("specjax")

_HELD_OUT_ONE_IN = 8
_SHARD_ANSWERS, _SHARD_BYTES, _SHARD_SECONDS = 32, 64 << 20, 60  # Any of these makes it time to write.
_KEPT_FREE = 256 << 20  # Answers never take the last of a disk, which others may need.
# In each period, capture takes in a quarter of the disk's bound. A busy server thus spares its disk, and has
# no cost of capture for the rest of the period.
_PERIOD_SECONDS, _PERIODS_TO_FILL = 900, 4
_NEWEST, _OLDER, _NEWEST_HELD_OUT = 448, 128, 64  # The answers that an attempt gets.


class Notes(NamedTuple):
    """What the gate needs to know of an answer, to draft for it as the engine did."""

    prompt_digests: np.ndarray  # Answers to one prompt are held out together, and count as one observation.
    first_positions: np.ndarray  # The position of the answer's first row in the whole text.
    keys: np.ndarray  # The key of the sample's noise.
    filters: np.ndarray  # Temperature, top-k, top-p and min-p.


class Selection(NamedTuple):
    """The shards of one attempt."""

    training: list[Shard]
    held_out: list[Shard]


def _enough(shards: Sequence[Shard], answers: int) -> list[Shard]:
    """The first of the shards, as many as it takes to have that many answers."""
    ends = np.cumsum([shard.answers for shard in shards])
    return list(shards[: int(np.searchsorted(ends, answers)) + 1])


class Store:
    """Gathers answers into shards, and deletes the oldest to stay within `limit` bytes.

    Any thread may call the methods. Only `flush` waits for the disk.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        shards = sorted(shard for part in (TRAINING, HELD_OUT) for shard in list_shards(folder / part))
        self._sizes = {shard: shard.path.stat().st_size for shard in shards}  # The oldest is first.
        self._next_number = shards[-1].number + 1 if shards else 0
        self._in_use: set[Shard] = set()
        self._waiting: list[tuple[Answer, Notes]] = []
        self._waiting_since = self._period_began = time.monotonic()
        self._allowance = limit // _PERIODS_TO_FILL
        self._lock, self._disk_lock = threading.RLock(), threading.RLock()
        self._writer = ThreadPoolExecutor(1, "specjax-store")
        self._failing, self._scratch = False, np.empty((0, 0), np.float16)
        self.unwritten_bytes = self.num_stored = self.num_dropped = 0

    @property
    def wants_more(self) -> bool:
        if time.monotonic() > self._period_began + _PERIOD_SECONDS:
            self._period_began, self._allowance = time.monotonic(), self._limit // _PERIODS_TO_FILL
        return self._allowance > 0

    @property
    def stored_bytes(self) -> int:
        return sum(list(self._sizes.values()))

    @property
    def is_nearly_full(self) -> bool:
        return self.stored_bytes > 0.75 * self._limit

    def shards(self, part: str) -> list[Shard]:
        return [shard for shard in list(self._sizes) if shard.path.parent.name == part]

    def add(self, answer: Answer, notes: Notes) -> None:
        with self._lock:
            if not self._waiting:
                self._waiting_since = time.monotonic()
            self._waiting.append((answer, notes))
            self.unwritten_bytes += size_of(answer)
            self._allowance -= size_of(answer)
        self.flush_if_due()

    def count_dropped(self, answers: int = 1) -> None:
        with self._lock:
            self.num_dropped += answers

    def flush_if_due(self) -> None:
        is_full = len(self._waiting) >= _SHARD_ANSWERS or self.unwritten_bytes >= _SHARD_BYTES
        if self._waiting and (is_full or time.monotonic() > self._waiting_since + _SHARD_SECONDS):
            with suppress(RuntimeError):  # Python is exiting, and the owner calls `flush` itself.
                self._writer.submit(self.flush)

    def flush(self) -> None:
        """Write the waiting answers. If that fails, they are dropped."""
        with self._disk_lock:
            with self._lock:
                waiting, self._waiting = self._waiting, []
            for part in (TRAINING, HELD_OUT):
                if chosen := [each for each in waiting if _part_of(each[1]) == part]:
                    self._write(part, *zip(*chosen, strict=True))
            with self._lock:
                self.unwritten_bytes -= sum(size_of(answer) for answer, _ in waiting)

    @contextmanager
    def selecting(self) -> Iterator[Selection]:
        """Yield the shards for an attempt, which are not deleted until the block is left.

        They are the newest, and a random sample of older ones, so that earlier traffic is not forgotten.
        """
        with self._disk_lock:
            self._sizes = {shard: size for shard, size in self._sizes.items() if shard.path.exists()}
            shards = self.shards(TRAINING)[::-1]
            newest = _enough(shards, _NEWEST)
            older = random.Random(self._next_number).sample(shards[len(newest) :], len(shards) - len(newest))
            held_out = _enough(self.shards(HELD_OUT)[::-1], _NEWEST_HELD_OUT)
            selection = Selection(newest + _enough(older, _OLDER), held_out)
            self._in_use = {*selection.training, *held_out}
        try:
            yield selection
        finally:
            self._in_use = set()

    def _write(self, part: str, answers: Sequence[Answer], notes: Sequence[Notes]) -> None:
        shard = Shard.new(self._folder / part, self._next_number, len(answers))
        size = sum(map(size_of, answers))
        try:
            if not self._make_room(size):
                return self.count_dropped(len(answers))
            if shutil.disk_usage(self._folder).free < size + _KEPT_FREE:
                raise InputError(
                    f"The disk of {self._folder} is full. Free some space, or lower learn_disk_gb."
                )
            columns = Notes(*map(np.stack, zip(*notes, strict=True)))._asdict()
            with writing(shard.path, private=True) as path:
                safetensors.numpy.save_file(
                    shard_tensors(answers, self._scratch_for(answers)) | columns, path
                )
            self._sizes[shard] = shard.path.stat().st_size
        except (InputError, OSError) as error:
            if not self._failing:
                log.warning("Serving goes on, but captured answers are dropped. %s", error)
            self._failing = True
            return self.count_dropped(len(answers))
        self._failing = False
        self._next_number += 1
        self.num_stored += len(answers)

    def _scratch_for(self, answers: Sequence[Answer]) -> np.ndarray:
        """An array for the answers' features. It is reused, since page faults cost more than the writing."""
        rows = sum(len(answer.features) for answer in answers)
        if rows > len(self._scratch):
            self._scratch = np.empty((2 * rows, answers[0].features.shape[1]), np.float16)
        return self._scratch[:rows]

    def _make_room(self, size: int) -> bool:
        """Delete the oldest shards until `size` more bytes fit, and return False if they cannot."""
        if size + sum(self._sizes[shard] for shard in self._in_use) > self._limit:
            return False
        excess = self.stored_bytes + size - self._limit
        for shard in [shard for shard in self._sizes if shard not in self._in_use]:
            if excess <= 0:
                break
            shard.path.unlink(missing_ok=True)
            excess -= self._sizes.pop(shard)
        return True


def size_of(answer: Answer) -> int:
    """The bytes of an answer in a shard, with room for its notes and its share of the header."""
    return sum(array.nbytes for array in answer) + 1024


def _part_of(notes: Notes) -> str:
    return TRAINING if notes.prompt_digests % _HELD_OUT_ONE_IN else HELD_OUT
