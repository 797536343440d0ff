"""The `learn_dir`: who may use it, the versions of the drafter in it, and which of them is served.

Every change is one rename, and a version is complete before the state names it. So a kill at any moment
leaves a drafter that loads.
"""

from __future__ import annotations

import fcntl
import gc
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, ValidationError

from specjax.checkpoint import writing
from specjax.config.base import explain
from specjax.errors import InputError
from specjax.training import folders
from specjax.training.traffic import FORMAT_VERSION, HELD_OUT, KIND, TRAINING, read_settings

ORIGINAL = 0  # The version of the drafter that the settings name. Its files stay where they are.
_KEPT_VERSIONS = 5
_LOCK, _STATE, _STATE_LOCK = "engine.lock", "state.json", "state.lock"


class Swap(BaseModel):
    """A version that was learned, and the accepted lengths by which it was let in."""

    version: int
    based_on: int
    time: datetime
    accepted_length_before: float
    accepted_length_after: float


class State(BaseModel):
    """The content of state.json."""

    version: NonNegativeInt = ORIGINAL
    paused: bool = False  # Whether an operator has chosen the version, so that learning may not replace it.
    rate_factor: PositiveFloat = 1  # It falls after an attempt that did harm.
    tried_through: int = -1  # The number of the newest shard that an attempt has had.
    refusals: NonNegativeInt = 0  # The attempts since the last swap.
    swaps: list[Swap] = []

    @property
    def swap(self) -> Swap | None:
        """The swap that first brought in the served version."""
        return next((swap for swap in self.swaps if swap.version == self.version), None)

    @property
    def lineage(self) -> list[int]:
        """The served version, the one that it was learned from, and so on to the original."""
        bases, versions = {swap.version: swap.based_on for swap in self.swaps}, [self.version]
        while versions[-1] != ORIGINAL:
            versions.append(bases.pop(versions[-1], ORIGINAL))
        return versions


def _open_private(path: Path) -> IO[bytes]:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


class LearnFolder:
    """One engine at a time may `claim` the folder. Any process may read and edit its state."""

    def __init__(self, name: str | Path) -> None:
        self.path = Path(name).expanduser().absolute()
        self.candidate = self.path / "candidate"  # An attempt writes its drafter here.
        self._lock: IO[bytes] | None = None

    def claim(self, settings: dict[str, Any]) -> None:
        """Take the folder until `release` or the end of the process, and check what it was made for."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        others = {path.name for path in self.path.iterdir() if not path.name.startswith(".")}
        if others - {_LOCK, "lost+found"} and folders.noted(self.path).get("kind") != KIND:
            raise InputError(f"The learn_dir {self.path} has other files in it. Give a new or empty folder.")
        self.path.chmod(0o700)
        self._lock = _open_private(self.path / _LOCK)
        if not self._try_lock():
            gc.collect()  # An `LLM` that has been dropped may still hold it.
            if not self._try_lock():
                raise InputError(
                    f"The learn_dir {self.path} is in use by another server or LLM. Stop that one, or give "
                    "each a folder of its own."
                )
        if not folders.is_claimed(self.path):
            with writing(self.path / folders.RECORD, private=True) as path:
                record = {"format_version": FORMAT_VERSION, "kind": KIND, **settings}
                path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        self._check(settings)
        self.discard_candidate()
        for partial in [*self.path.glob(".*.partial"), *self.path.glob("*/.*")]:
            if partial.is_file():
                partial.unlink()
        for part in (TRAINING, HELD_OUT, "drafters"):
            (self.path / part).mkdir(0o700, exist_ok=True)

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def state(self) -> State:
        path = self.path / _STATE
        try:
            return State.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return State()
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged: {explain(error)} Delete it to go back to the original drafter."
            ) from None

    @contextmanager
    def editing(self) -> Iterator[State]:
        """Yield the state, and store it afterwards. An engine and an operator may both want to change it."""
        with _open_private(self.path / _STATE_LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (state := self.state())
            with writing(self.path / _STATE, private=True) as path:
                path.write_text(state.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def drafter(self, version: int) -> Path:
        return self.path / "drafters" / f"{version:04}"

    def versions(self) -> list[int]:
        """The learned versions that are still kept, oldest first."""
        return sorted(int(path.name) for path in self.path.glob("drafters/*") if path.name.isdecimal())

    def publish(self, replaced: int, based_on: int, before: float, after: float) -> State:
        """Make the candidate the served version in place of `replaced`, and return the new state."""
        with self.editing() as state:
            if state.paused or state.version != replaced:
                raise InputError("An operator has chosen a version meanwhile.")
            state.version = 1 + max([ORIGINAL, *self.versions(), *(swap.version for swap in state.swaps)])
            self.candidate.rename(self.drafter(state.version))
            figures = {"accepted_length_before": before, "accepted_length_after": after}
            now = datetime.now(UTC).replace(microsecond=0)
            state.swaps.append(Swap(version=state.version, based_on=based_on, time=now, **figures))
        for version in set(self.versions()[:-_KEPT_VERSIONS]) - {based_on}:
            shutil.rmtree(self.drafter(version), ignore_errors=True)
        return state

    def choose(self, version: int) -> None:
        """Serve this version, and learn no other until `resume`."""
        with self.editing() as state:
            if version not in (kept := [ORIGINAL, *self.versions()]):
                raise InputError(f"{self.path} has no version {version}. Choose from: {str(kept)[1:-1]}.")
            state.version, state.paused = version, True

    def resume(self) -> None:
        with self.editing() as state:
            state.paused, state.refusals = False, 0

    def discard_candidate(self) -> None:
        shutil.rmtree(self.candidate, ignore_errors=True)

    def _try_lock(self) -> bool:
        assert self._lock
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _check(self, ours: dict[str, Any]) -> None:
        theirs = read_settings(self.path)
        for what, keys in (
            ("target", ["target_sizes", "target_weights"]),
            ("drafter", ["drafter_weights", "taps"]),
        ):
            if any(theirs.get(key) != ours[key] for key in keys):
                raise InputError(
                    f"The learn_dir {self.path} was made for the {what} {theirs.get(what)}, and "
                    f"{ours[what]} has other weights than that had. Give that {what}, or another learn_dir."
                )
