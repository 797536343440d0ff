"""The loop: launch the next round, then read the one before it."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from specjax.config import SamplingParams
from specjax.decoding.plan import NOT_FINITE, Report
from specjax.decoding.state import Guidance
from specjax.decoding.steering import COPIED
from specjax.engine.auto import AutoPilot
from specjax.engine.corpus import Corpus
from specjax.engine.devices import explaining_exhaustion
from specjax.engine.intake import Intake
from specjax.engine.loading import Parts
from specjax.engine.pilot import Outcome, Pilot, PlainPilot
from specjax.engine.planning import write_plan
from specjax.engine.request import Request, Sample
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Schedule, Scheduler, Seat, Turn
from specjax.engine.timing import Block, RoundTrace, Timing, run_timed
from specjax.engine.totals import Totals
from specjax.engine.watch import AcceptanceWatch
from specjax.errors import GenerationError, GrammarError, log_failure
from specjax.progress import progress_bar

log = logging.getLogger("specjax")

Answer = TypeVar("Answer")

_NOT_FINITE = (
    "The model's logits are not finite. The usual causes are float16, whose range is too small for many "
    'models (use dtype="bfloat16"), and a damaged file (download or convert the weights again).'
)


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
        self.tracer: Callable[[RoundTrace], None] | None = None  # While it is set, no round runs ahead.
        lookup = parts.layout.lookup
        self._corpus = Corpus(lookup) if lookup and lookup.corpus_tokens else None
        self._flight: _Flight | None = None
        self._no_drafts: list[list[int]] = [[]] * parts.layout.num_slots
        self._aborted: deque[Request] = deque()
        drafter, given = parts.models.drafter, parts.config.speculative_config
        name = given and (given.model or f"the MTP layer of {parts.config.model}")
        self._watch = AcceptanceWatch(name) if name and drafter is not None and drafter.uses_pick else None
        self.pilot = self._new_pilot()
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
        """Advance by one round. If that raises, every request has failed, and the engine is as new.

        An error in the host's work for one sample ends only that sample.
        """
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
                self._ask(lambda pilot: pilot.rest())
        except BaseException as error:
            interrupted = GenerationError("Another caller of this engine was interrupted. Try again.")
            self._restart(error if isinstance(error, Exception) else interrupted)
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
        self.try_out()
        self.totals = Totals.zero(self.layout.depth)

    def try_out(self) -> None:
        """Raise unless the engine can generate a token."""
        request = self.prepare([0], SamplingParams(max_tokens=1, seed=0))
        self.submit(request)
        while not request.finished:
            self.step()
        request.check()

    def reset_prefix_cache(self) -> None:
        """Forget earlier requests: their pages, and the replies that a lookup would draft from."""
        self.scheduler.forget_prefixes()
        if self._corpus:
            self._corpus.clear()

    def _drop_aborted(self) -> None:
        while self._aborted:
            for sample in self._aborted.popleft().samples:
                if not sample.completion:
                    self._end(sample, None)

    def _end(self, sample: Sample, error: Exception | None) -> None:
        self.scheduler.remove(sample)
        with self._isolating(sample):
            sample.abort(error)

    @contextmanager
    def _isolating(self, sample: Sample) -> Iterator[None]:
        """Around work on the host for one sample. It must not pass the device's state on."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except GrammarError as error:
            log.warning("A request was aborted. %s", error)
            self._end(sample, error.with_traceback(None))
        except BaseException as error:  # A panic in a Rust library is no Exception.
            log_failure(log, error)
            failure = GenerationError(
                f"specjax failed on this request with {type(error).__name__}. See its log."
            )
            failure.__cause__ = error
            self.scheduler.remove(sample)
            sample.fail(failure)

    def _new_pilot(self) -> Pilot:
        if not self.layout.adaptive:
            return Pilot(self.parts)
        return AutoPilot(self.parts, self.runner.programs.token_buckets, self._watch)

    def _ask(self, question: Callable[[Pilot], Answer]) -> Answer:
        """No choice of N changes the text, so an error in making one need not end any request."""
        try:
            if isinstance(self.pilot, PlainPilot) and self.pilot.rounds_left <= 0:
                self.pilot = self._new_pilot()
            return question(self.pilot)
        except Exception:
            if not self.layout.adaptive:
                raise
            self.pilot = PlainPilot(self.parts)
            log.exception("Choosing N failed, so the next %d rounds have no drafts.", self.pilot.rounds_left)
            return question(self.pilot)

    def _launch(self) -> _Flight | None:
        # A preempted sample resumes from the tokens that the host knows, so none may be in flight.
        scheduler = self.scheduler
        schedule = scheduler.schedule(self._flight is None, self._allot)
        if schedule is None:
            return None
        for seat in schedule.admitted:
            with self._isolating(seat.sample):
                described = self.runner.describe(seat)
            if seat.sample.completion:  # Its slot still holds the request before it.
                scheduler.withdraw(seat, schedule)
                continue
            self.runner.admit(seat, described)
            if seat.sample.first_scheduled is None:
                seat.sample.first_scheduled = time.monotonic()
                self.totals.count_prompt(len(seat.sample.tokens), seat.held[0])
        self._guide(schedule)
        if not (turns := schedule.turns):
            return None
        load = min(len(scheduler.running) + len(scheduler.waiting), self.layout.num_slots)
        plan = write_plan(
            self.layout, schedule, self._ask(lambda pilot: pilot.steer(schedule, load)), self._corpus
        )
        drafting = sum(bool(gain and plan.depth[seat.slot] > 0) for seat, _, gain in turns)
        if self.tracer or self._ask(lambda pilot: pilot.wants_timing):
            report, timing = run_timed(self.runner, schedule, plan, drafting)
            if not timing.compiled:
                self._ask(lambda pilot: pilot.timed(timing))
        else:
            report, timing = self.runner.run(plan, schedule.rows, drafting), None
        for slot, row in schedule.snapshots:
            self.runner.copy_recurrent(slot, row)
        return _Flight(turns, report, any(gain > 1 for _, _, gain in turns), timing)

    def _allot(self, decoding: list[Seat]) -> int:
        return self._ask(lambda pilot: pilot.allot(decoding))

    def _guide(self, schedule: Schedule) -> None:
        if not (turns := [turn for turn in schedule.turns if turn.seat.guide and turn.gain]):
            return
        draft = self.runner.state.draft
        tokens, counts, grades = (
            np.array(array).tolist() for array in (draft.tokens, draft.counts, draft.grades)
        )
        for seat, _, gain in turns:
            assert seat.guide is not None
            with self._isolating(seat.sample):
                block = seat.guide.walk(tokens[seat.slot][: counts[seat.slot]], grades[seat.slot], gain - 1)
            if seat.sample.completion:
                self.scheduler.withdraw(seat, schedule)
            else:
                self.runner.guide(seat.slot, block)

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

        for turn in turns:
            seat, slot = turn.seat, turn.seat.slot
            seat.ahead -= turn.gain
            outcome = Outcome(
                seat,
                tokens[slot][: emitted[slot]],
                verified[slot],
                accepted[slot],
                drafts[slot],
                grades[slot],
            )
            with self._isolating(seat.sample):
                self._deliver(turn, outcome, report)
            if seat.sample.error:
                continue
            self.scheduler.publish(seat, cached[slot])
            if outcome.tokens:
                outcomes.append(outcome)
                self._count(outcome)
            if seat.sample.completion:
                self.scheduler.remove(seat.sample)
                if self._corpus:
                    self._corpus.add(seat.sample.tokens[len(seat.sample.request.prompt) :])
        self._ask(lambda pilot: pilot.learn(outcomes))
        return outcomes

    def _deliver(self, turn: Turn, outcome: Outcome, report: Report) -> None:
        (seat, rows, gain), sample, tokens = turn, turn.seat.sample, outcome.tokens
        request, params, logprobs = sample.request, sample.request.params, None
        if NOT_FINITE in tokens:
            tokens = tokens[: tokens.index(NOT_FINITE)]
        prompt_rows = rows - gain if seat.scores_prompt else 0
        if prompt_rows and params.prompt_logprobs is not None:
            first = int(report.first_score[seat.slot])
            request.prompt_logprobs += request.read_logprobs(
                report.scores, first, prompt_rows, params.prompt_logprobs
            )
        if tokens:
            if params.logprobs is not None:
                first = int(report.first_score[seat.slot]) + prompt_rows
                logprobs = request.read_logprobs(report.scores, first, len(tokens), params.logprobs)
            sample.extend(tokens, outcome.verified, outcome.accepted, logprobs)
        if len(tokens) < len(outcome.tokens) and not sample.completion:
            self._end(sample, GenerationError(_NOT_FINITE))

    def _count(self, outcome: Outcome) -> None:
        self.totals.count_draft(outcome.verified, outcome.accepted)
        if self._watch and outcome.verified and outcome.grades[0] < COPIED:
            self._watch.count(outcome.accepted > 0)

    def _trace(self, tracer: Callable[[RoundTrace], None], flight: _Flight, began: float) -> None:
        self._flight, timing = None, flight.timing
        assert timing is not None
        blocks = [
            Block(o.seat.sample, o.drafts[: o.verified], o.accepted, o.tokens) for o in self._read(flight)
        ]
        host = time.perf_counter() - began - timing.verify_seconds - timing.draft_seconds
        tracer(RoundTrace(timing.verify_seconds, timing.draft_seconds, host, timing.prompt_rows, blocks))

    def _restart(self, error: Exception) -> None:
        """The state may have been donated to a call that never returned, so nothing of it can be trusted."""
        samples = [*self.scheduler.running, *self.scheduler.waiting]
        preemptions = self.scheduler.num_preemptions
        self.scheduler = Scheduler(self.layout, self.parts.config.enable_prefix_caching)
        self.scheduler.num_preemptions, self._flight = preemptions, None
        for sample in samples:
            if not sample.completion:
                sample.fail(error)
        self.runner.reset()
