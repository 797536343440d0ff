"""The loop: launch the next round, then read the one before it."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from specjax.config import SamplingParams
from specjax.decoding.plan import Report
from specjax.decoding.state import Guidance
from specjax.decoding.steering import COPIED
from specjax.engine.auto import AutoPilot
from specjax.engine.corpus import Corpus
from specjax.engine.devices import explaining_exhaustion
from specjax.engine.guide import GrammarFailed
from specjax.engine.intake import Intake
from specjax.engine.loading import Parts
from specjax.engine.pilot import Outcome, Pilot
from specjax.engine.planning import write_plan
from specjax.engine.request import Request
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler, Turn
from specjax.engine.timing import Block, RoundTrace, Timing, run_timed
from specjax.engine.totals import Totals
from specjax.engine.watch import AcceptanceWatch
from specjax.progress import progress_bar

log = logging.getLogger("specjax")


class _Flight(NamedTuple):
    turns: list[Turn]
    report: Report
    drafted: bool  # Whether any turn may have had drafts.
    timing: Timing | None


class Engine:
    """Continuous batching over one copy of the model. Call it from one thread at a time."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.layout = parts, parts.layout
        self.runner = Runner(parts.layout, parts.models)
        self.scheduler = Scheduler(parts.layout, parts.config.enable_prefix_caching)
        self.totals = Totals.zero(parts.layout.depth)
        self.intake = Intake(parts)
        self.prepare = self.intake.prepare
        self.pilot = (
            AutoPilot(parts, self.runner.programs.token_buckets) if parts.layout.adaptive else Pilot(parts)
        )
        self.tracer: Callable[[RoundTrace], None] | None = None  # While it is set, no round runs ahead.
        lookup = parts.layout.lookup
        self._corpus = Corpus(lookup) if lookup and lookup.corpus_tokens else None
        self._flight: _Flight | None = None
        self._no_drafts: list[list[int]] = [[]] * parts.layout.num_slots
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
            began = time.perf_counter()
            self._drop_aborted()
            if self._flight and any(turn.seat.guide and turn.gain for turn in self._flight.turns):
                self._read(self._flight)  # A grammar has to know the text so far.
                self._flight = None
            earlier, self._flight = self._flight, self._launch()
            if earlier:
                self._read(earlier)
            if self.tracer and self._flight:
                self._trace(self.tracer, self._flight, began)
            if not self.busy:
                self.pilot.rest()
        except BaseException:
            self._restart()
            raise

    def warm_up(self) -> None:
        """Compile everything that this engine can need."""
        programs = self.runner.programs
        calls = programs.all_calls
        advice = "Lower gpu_memory_utilization, max_num_seqs or max_num_batched_tokens"
        with explaining_exhaustion("warming up", advice), progress_bar("Compiling", len(calls)) as advance:
            programs.compile(calls, advance)
            self.runner.run_idle(calls)
            if self.layout.num_snapshots:
                self.runner.copy_recurrent(0, 0)
            self.runner.guide(0, Guidance.blank(self.layout))
            self.runner.wait()
        request = self.prepare([0], SamplingParams(max_tokens=1, seed=0))
        self.submit(request)
        while not request.finished:
            self.step()
        self.totals = Totals.zero(self.layout.depth)

    def reset_prefix_cache(self) -> None:
        """Forget earlier requests: their pages, and the replies that a lookup would draft from."""
        self.scheduler.forget_prefixes()
        if self._corpus:
            self._corpus.clear()

    def _drop_aborted(self) -> None:
        while self._aborted:
            for sample in self._aborted.popleft().samples:
                if not sample.completion:
                    self.scheduler.remove(sample)
                    sample.abort()

    def _launch(self) -> _Flight | None:
        # A preempted sample resumes from the tokens that the host knows, so none may be in flight.
        scheduler = self.scheduler
        schedule = scheduler.schedule(self._flight is None, self.pilot.allot)
        if schedule is None:
            return None
        for seat in schedule.admitted:
            self.runner.admit(seat)
            if seat.sample.first_scheduled is None:
                seat.sample.first_scheduled = time.monotonic()
                self.totals.count_prompt(len(seat.sample.tokens), seat.held[0])
        turns = schedule.turns
        self._guide([turn for turn in turns if turn.seat.guide and turn.gain])
        load = min(len(scheduler.running) + len(scheduler.waiting), self.layout.num_slots)
        plan = write_plan(self.layout, schedule, self.pilot.steer(schedule, load), self._corpus)
        drafting = sum(bool(gain and plan.depth[seat.slot] > 0) for seat, _, gain in turns)
        if self.tracer or self.pilot.wants_timing:
            report, timing = run_timed(self.runner, schedule, plan, drafting)
            if not timing.compiled:
                self.pilot.timed(timing)
        else:
            report, timing = self.runner.run(plan, schedule.rows, drafting), None
        for slot, row in schedule.snapshots:
            self.runner.copy_recurrent(slot, row)
        return _Flight(turns, report, any(gain > 1 for _, _, gain in turns), timing)

    def _guide(self, turns: list[Turn]) -> None:
        if not turns:
            return
        draft = self.runner.state.draft
        tokens, counts, grades = (
            np.array(array).tolist() for array in (draft.tokens, draft.counts, draft.grades)
        )
        for seat, _, gain in turns:
            assert seat.guide is not None
            try:
                block = seat.guide.walk(tokens[seat.slot][: counts[seat.slot]], grades[seat.slot], gain - 1)
                self.runner.guide(seat.slot, block)
            except GrammarFailed as error:
                log.warning("A request was aborted, because its grammar failed: %s", error)
                self.scheduler.remove(seat.sample)
                seat.sample.abort()

    def _read(self, flight: _Flight) -> list[Outcome]:
        turns = [turn for turn in flight.turns if not turn.seat.sample.completion]
        if not turns:
            return []
        report, outcomes = flight.report, []
        tokens, emitted, verified, accepted, cached = (np.asarray(array).tolist() for array in report[:5])
        drafts = grades = self._no_drafts
        if flight.drafted:
            drafts, grades = (np.asarray(array).tolist() for array in (report.drafts, report.grades))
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
                logprobs, block = None, (tokens[slot][: emitted[slot]], verified[slot], accepted[slot])
                if params.logprobs is not None:
                    first = int(report.first_score[slot]) + prompt_rows
                    logprobs = request.read_logprobs(report.scores, first, emitted[slot], params.logprobs)
                self.totals.count_draft(verified[slot], accepted[slot])
                sample.extend(*block, logprobs)
                outcomes.append(Outcome(seat, *block, drafts[slot], grades[slot]))
            if self._watch and verified[slot] and grades[slot][0] < COPIED:
                self._watch.count(accepted[slot])
            self.scheduler.publish(seat, cached[slot])
            if sample.completion:
                self.scheduler.remove(sample)
                if self._corpus:
                    self._corpus.add(sample.tokens[len(request.prompt) :])
        self.pilot.learn(outcomes)
        return outcomes

    def _trace(self, tracer: Callable[[RoundTrace], None], flight: _Flight, began: float) -> None:
        self._flight, timing = None, flight.timing
        assert timing is not None
        blocks = [
            Block(o.seat.sample, o.drafts[: o.verified], o.accepted, o.tokens) for o in self._read(flight)
        ]
        host = time.perf_counter() - began - timing.verify_seconds - timing.draft_seconds
        tracer(RoundTrace(timing.verify_seconds, timing.draft_seconds, host, timing.prompt_rows, blocks))

    def _restart(self) -> None:
        """The state may have been donated to a call that never returned, so nothing of it can be trusted."""
        samples = [*self.scheduler.running, *self.scheduler.waiting]
        self.scheduler = Scheduler(self.layout, self.parts.config.enable_prefix_caching)
        self._flight = None
        for sample in samples:
            if not sample.completion:
                sample.abort()
        self.runner.reset()
