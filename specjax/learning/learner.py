"""`Learner`, which connects the engines of one model to their `learn_dir`, and swaps their drafter."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from specjax.checkpoint import Checkpoint
from specjax.drafters import Drafter
from specjax.engine import Engine
from specjax.engine.startup.devices import explain_out_of_memory
from specjax.engine.startup.loading import ModelSpec
from specjax.errors import CheckpointError, InputError, SpecjaxError
from specjax.learning.capture import Capture
from specjax.learning.folder import ORIGINAL, LearnFolder, State
from specjax.learning.process import Job, Outcome, Pace, run_child
from specjax.learning.store import Selection, Store
from specjax.outputs import LearningResult
from specjax.training.traffic import count_answers

log = logging.getLogger("specjax")

OnEach = Callable[[Callable[[Engine], None]], None]  # Runs a function on every engine, between two rounds.
LEAST_ANSWERS, LEAST_HELD_OUT = 16, 8
_LOWEST_RATE_FACTOR = 1 / 27
# The engine's settings that decide a drafter's drafts. An attempt runs with the same.
_SERVED = {"model", "revision", "dtype", "quantization", "kv_cache_dtype", "kernels", "max_model_len"}


class Learner:
    """Captures the engines' answers, and runs attempts to learn from them, one at a time."""

    def __init__(
        self, spec: ModelSpec, engines: Sequence[Engine], folder: LearnFolder, device: int | None
    ) -> None:
        """Start to capture, and give the engines the current drafter. No thread may be stepping them yet."""
        assert spec.config.speculative_config and spec.drafter_spec and spec.drafter_spec.versions
        self.settings, self._versions = spec.config.speculative_config, spec.drafter_spec.versions
        self._spec, self._engines, self.folder, self._device = spec, engines, folder, device
        self._lock, self.closing, self._cwd = threading.RLock(), threading.Event(), Path.cwd()
        self.state = State()  # As the engines serve it. The folder's may be ahead.
        self._followed = ORIGINAL  # The folder's version when it was last read, whether it loaded or not.
        self.is_learning, self.num_attempts, self.num_swaps, self.num_failures = False, 0, 0, 0
        self.store = Store(folder.path, int(self.settings.learn_disk_gb * 1e9))
        self._captures = [Capture(engine.loaded, self.store) for engine in engines]
        for engine, capture in zip(engines, self._captures, strict=True):
            engine.capture = capture

        def directly(action: Callable[[Engine], None]) -> None:
            for engine in engines:
                action(engine)

        self.follow(directly)

    def follow(self, on_each: OnEach) -> None:
        """Serve the version that the folder names, or else the nearest one before it that loads."""
        with self._lock:
            state = self.folder.state()
            wanted, served = state.version, self.state.version
            for version in state.lineage if wanted != self._followed else ():
                try:
                    if version != served:
                        self._swap(self._load(self._checkpoint(version)), on_each)
                        log.info("Drafting with version %d of %s.", version, self.folder.path)
                    served = version
                    break
                except SpecjaxError as error:
                    log.warning(
                        "Version %d of the drafter does not load, so it is passed over. %s", version, error
                    )
            tried = max(state.tried_through, self.state.tried_through)  # A full disk may have lost ours.
            self._followed = wanted
            self.state = state.model_copy(update={"version": served, "tried_through": tried})

    def flush(self) -> None:
        """Write every answer that has ended."""
        for capture in self._captures:
            capture.drain()
        self.store.flush()

    def close(self) -> None:
        """End any attempt, write the waiting answers and give the folder up."""
        self.closing.set()
        self.flush()
        self.folder.release()

    def learn(
        self, on_each: OnEach, max_seconds: float | None = None, pace: Pace | None = None
    ) -> LearningResult:
        """Run an attempt now, and swap if its drafter is better. A failed attempt is logged, not raised."""
        began = time.time()
        deadline = began + max_seconds if max_seconds and max_seconds < math.inf else None
        with self._lock:
            self.follow(on_each)
            on_each(lambda _: None)  # A request may be seen to end before its last round has been captured.
            self.flush()
            with self.store.selecting() as selection:
                self._check_ready(selection)
                self.is_learning = True
                try:
                    outcome = run_child(self._job(selection, deadline), pace, self._is_cancelled)
                    outcome, swapped = self._conclude(outcome, on_each)
                finally:
                    self.is_learning = False
                    self.folder.discard_candidate()
            if not outcome.cancelled:
                self._remember(outcome, swapped, selection)
            counts = count_answers(selection.training), count_answers(selection.held_out)
            message = _describe(outcome, swapped, self.state.version, *counts)
            log.log(logging.WARNING if outcome.failure else logging.INFO, "%s", message)
            figures = outcome.before, outcome.after, *counts, outcome.steps, time.time() - began
            return LearningResult(swapped, self.state.version, *figures, message)

    def readings(self) -> Iterator[tuple[str, str, float]]:
        """Yield the name, help text and value of each metric. The name of a counter ends in "_total"."""
        name, store = "specjax:learn_{}".format, self.store
        yield name("drafter_version"), "The version that drafts. The original is 0.", self.state.version
        yield name("training"), "1 while an attempt to learn is under way.", int(self.is_learning)
        yield name("attempts_total"), "Attempts to learn that have ended.", self.num_attempts
        yield name("swaps_total"), "Those whose drafter was swapped in.", self.num_swaps
        yield name("failures_total"), "Those that crashed, diverged or could not write.", self.num_failures
        yield name("captured_answers_total"), "Answers that were stored.", store.num_stored
        yield name("dropped_answers_total"), "Answers for which there was no room.", store.num_dropped
        yield name("stored_bytes"), "The size of the stored answers.", store.stored_bytes
        if swap := self.state.swap:
            text = "The held-out accepted length {} the swap to this version.".format
            yield name("accepted_length_before"), text("before"), swap.accepted_length_before
            yield name("accepted_length_after"), text("after"), swap.accepted_length_after

    def _check_ready(self, selection: Selection) -> None:
        if self.state.paused:
            raise InputError(
                f"An operator has chosen version {self.state.version}, which pauses learning. Run "
                f"`specjax learned {self.folder.path} --resume`."
            )
        answers, held_out = map(count_answers, selection)
        if answers < LEAST_ANSWERS or held_out < LEAST_HELD_OUT:
            raise InputError(
                f"Learning needs {LEAST_ANSWERS} answers to train on and {LEAST_HELD_OUT} held-out ones, but "
                f"{self.folder.path} has {answers} and {held_out}. One prompt in 8 is held out, so answer "
                "about 100 different prompts first."
            )

    def _is_cancelled(self) -> bool:
        return self.closing.is_set() or self.folder.state().paused

    def _job(self, selection: Selection, deadline: float | None) -> Job:
        spec, version = self._spec, self.state.version
        speculative = self.settings.model_dump(exclude_unset=True, exclude={"draft_tensor_parallel_size"})
        engine = spec.config.model_dump(include=_SERVED) | {"hf_overrides": dict(spec.files.overrides)}
        for settings, files in (engine, spec.files), (speculative, self._versions.original):
            if files.remote:  # The Hub may have a newer commit by now than this snapshot's.
                settings["revision"] = files.folder.name
        return Job(
            cwd=self._cwd,
            engine=engine | {"speculative_config": speculative},
            base=None if version == ORIGINAL else str(self.folder.drafter(version)),
            training=[shard.path for shard in selection.training],
            held_out=[shard.path for shard in selection.held_out],
            out=self.folder.candidate,
            rate_factor=self.state.rate_factor,
            deadline=deadline,
            device=self._device,
        )

    def _conclude(self, outcome: Outcome, on_each: OnEach) -> tuple[Outcome, bool]:
        """Publish a better drafter and swap it in. Return the final outcome, and whether that happened."""
        if not (outcome.is_better and outcome.before and outcome.after):
            return outcome, False
        try:
            drafters = self._load(Checkpoint.open(str(self.folder.candidate)))
            state = self.folder.publish(self._followed, self.state.version, outcome.before, outcome.after)
        except (SpecjaxError, OSError) as error:
            return outcome.model_copy(update={"failure": str(error)}), False
        self._swap(drafters, on_each)
        self._followed, self.state = state.version, state
        return outcome, True

    def _remember(self, outcome: Outcome, swapped: bool, selection: Selection) -> None:
        """Count an attempt, and lower the next one's learning rate if it did harm."""
        self.num_attempts += 1
        self.num_swaps += swapped
        self.num_failures += outcome.failure is not None
        harmed = outcome.diverged or (outcome.after or 0) < (outcome.before or 0)
        factor = self.state.rate_factor
        if harmed or not outcome.failure:
            factor = max(factor / 3, _LOWEST_RATE_FACTOR) if harmed else min(3 * factor, 1)
        changes = {
            "rate_factor": factor,
            "refusals": 0 if swapped else self.state.refusals + 1,
            "tried_through": max(shard.number for shard in selection.training),
        }
        self.state = self.state.model_copy(update=changes)
        with suppress(InputError, OSError), self.folder.editing() as state:  # A full disk has been reported.
            for name, value in changes.items():
                setattr(state, name, value)

    def _checkpoint(self, version: int) -> Checkpoint:
        if version == ORIGINAL:
            return self._versions.original
        return Checkpoint.open(str(self.folder.drafter(version)))

    def _load(self, files: Checkpoint) -> dict[Engine, Drafter]:
        """Put a version on each engine's devices, and check that their compiled programs can take it."""

        def arrays(drafter: Any) -> list[Any]:
            return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(drafter)]

        first, *others = self._engines
        with explain_out_of_memory("loading a drafter", "Lower gpu_memory_utilization"):
            new = self._versions.load(files)
            if arrays(new) != arrays(first.loaded.models.drafter):
                raise CheckpointError(f"{files.name} does not have the shapes of the served drafter.")
            return {first: new} | {engine: engine.layout.placement.copy(new) for engine in others}

    def _swap(self, drafters: dict[Engine, Drafter], on_each: OnEach) -> None:
        on_each(lambda engine: engine.swap_drafter(drafters[engine]))


def _describe(outcome: Outcome, swapped: bool, version: int, answers: int, held_out: int) -> str:
    if outcome.cancelled:
        return "An attempt to learn was cancelled."
    if outcome.failure:
        return f"An attempt to learn failed, and version {version} of the drafter stays. {outcome.failure}"
    figures = (
        f"After {outcome.steps} steps on {answers} answers, the accepted length on {held_out} held-out "
        f"answers went from {outcome.before:.2f} to {outcome.after:.2f}."
    )
    if swapped:
        return f"Swapped to version {version} of the drafter. {figures}"
    return f"Version {version} of the drafter stays, since the new one is not clearly better. {figures}"
