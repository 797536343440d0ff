"""The loop: launch the next round, then read the one before it."""

from __future__ import annotations

import logging
import time
from collections import deque
from typing import NamedTuple

import jax
import numpy as np

from specjax.config import SamplingParams
from specjax.decoding.round import Plan, Report
from specjax.engine.devices import explaining_exhaustion
from specjax.engine.intake import Intake
from specjax.engine.loading import Parts
from specjax.engine.request import Request
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler, Turn
from specjax.engine.totals import Totals
from specjax.engine.watch import AcceptanceWatch
from specjax.progress import progress_bar

log = logging.getLogger("specjax")


class _Flight(NamedTuple):
    turns: list[Turn]
    report: Report


class Engine:
    """Continuous batching over one copy of the model. Call it from one thread at a time."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.layout = parts, parts.layout
        self.runner = Runner(parts.layout, parts.models)
        self.scheduler = Scheduler(parts.layout, parts.config.enable_prefix_caching)
        self.totals = Totals.zero(parts.layout.depth)
        self.intake = Intake(parts)
        self.prepare = self.intake.prepare
        self._flight: _Flight | None = None
        self._aborted: deque[Request] = deque()
        drafter = parts.models.drafter
        self._watch = AcceptanceWatch() if drafter is not None and drafter.uses_pick else None
        if parts.layout.synthetic_rates is not None:
            log.warning(
                "Synthetic acceptance keeps wrong drafts. It is for timing; the text is not the model's."
            )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.extend(request.samples)

    def abort(self, request: Request) -> None:
        """End a submitted request at the start of the next step.

        Any thread may call this, and so may the garbage collector in the middle of a step.
        """
        self._aborted.append(request)

    def step(self) -> None:
        """Advance by one round. If that fails or is interrupted, every request is aborted."""
        try:
            self._drop_aborted()
            earlier, self._flight = self._flight, self._launch()
            if earlier:
                self._read(earlier)
        except BaseException:
            self._restart()
            raise

    def warm_up(self) -> None:
        """Compile everything that this engine can need."""
        programs = self.runner.programs
        rounds = [(n, 0) for n in programs.token_buckets] + [(1, n) for n in programs.request_buckets]
        advice = "Lower gpu_memory_utilization, max_num_seqs or max_num_batched_tokens"
        with explaining_exhaustion("warming up", advice), progress_bar("Compiling", len(rounds)) as advance:
            for tokens, slots in rounds:
                self.runner.run(Plan.blank(self.layout), tokens, slots)
                advance(1)
            if self.layout.num_snapshots:
                self.runner.copy_recurrent(0, 0)
            self.runner.wait()
        request = self.prepare([0], SamplingParams(max_tokens=1, seed=0))
        self.submit(request)
        while not request.finished:
            self.step()
        self.totals = Totals.zero(self.layout.depth)

    def reset_prefix_cache(self) -> None:
        self.scheduler.forget_prefixes()

    def _drop_aborted(self) -> None:
        while self._aborted:
            for sample in self._aborted.popleft().samples:
                if not sample.completion:
                    self.scheduler.remove(sample)
                    sample.abort()

    def _launch(self) -> _Flight | None:
        # A preempted sample resumes from the tokens that the host knows, so none may be in flight.
        schedule = self.scheduler.schedule(may_preempt=self._flight is None)
        if schedule is None:
            return None
        for seat in schedule.admitted:
            self.runner.admit(seat)
            if seat.sample.first_scheduled is None:
                seat.sample.first_scheduled = time.monotonic()
                self.totals.count_prompt(len(seat.sample.tokens), seat.cached)
        turns = schedule.turns
        drafting = sum(turn.gain > 0 and turn.seat.depth > 0 for turn in turns)
        report = self.runner.run(schedule.plan, sum(turn.rows for turn in turns), drafting)
        for slot, row in schedule.snapshots:
            self.runner.copy_recurrent(slot, row)
        return _Flight(turns, report)

    def _read(self, flight: _Flight) -> None:
        turns = [turn for turn in flight.turns if not turn.seat.sample.completion]
        if not turns:
            return
        report = flight.report
        tokens, emitted, verified, accepted, cached = (np.asarray(array).tolist() for array in report[:5])
        if any(
            turn.seat.scores_prompt or turn.seat.sample.request.params.logprobs is not None for turn in turns
        ):
            report = jax.device_get(report)

        for seat, rows, gain in turns:
            sample, slot = seat.sample, seat.slot
            request, params = sample.request, sample.request.params
            seat.ahead -= gain
            prompt_rows = rows - gain if seat.scores_prompt else 0
            if prompt_rows and params.prompt_logprobs is not None:
                first = int(report.first_score[slot])
                request.prompt_logprobs += request.read_logprobs(
                    report.scores, first, prompt_rows, params.prompt_logprobs
                )
            if emitted[slot]:
                logprobs = None
                if params.logprobs is not None:
                    first = int(report.first_score[slot]) + prompt_rows
                    logprobs = request.read_logprobs(report.scores, first, emitted[slot], params.logprobs)
                self.totals.count_draft(verified[slot], accepted[slot])
                sample.extend(tokens[slot][: emitted[slot]], verified[slot], accepted[slot], logprobs)
            if self._watch and verified[slot]:
                self._watch.count(accepted[slot])
            self.scheduler.publish(seat, cached[slot])
            if sample.completion:
                self.scheduler.remove(sample)

    def _restart(self) -> None:
        """The state may have been donated to a call that never returned, so nothing of it can be trusted."""
        samples = [*self.scheduler.running, *self.scheduler.waiting]
        self.scheduler = Scheduler(self.layout, self.parts.config.enable_prefix_caching)
        self._flight = None
        for sample in samples:
            if not sample.completion:
                sample.abort()
        self.runner.reset()
