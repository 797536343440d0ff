"""The engine's loop. Each step launches the next round on the device, and then reads the one before it."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from flax import nnx

from specjax.config import SamplingParams
from specjax.decoding.budget import MATCHED
from specjax.decoding.plan import NOT_FINITE, Report
from specjax.decoding.state import Guidance
from specjax.drafters import Drafter
from specjax.engine.draft_length import AutomaticDraftLength, DraftLength, NoDrafts, Outcome
from specjax.engine.draft_length.corpus import Corpus
from specjax.engine.planning import write_plan
from specjax.engine.requests.guide import Guide
from specjax.engine.requests.inputs import InputProcessor
from specjax.engine.requests.request import Request, Sample
from specjax.engine.runner import Runner
from specjax.engine.scheduler import BatchEntry, Schedule, Scheduler, Slot
from specjax.engine.startup.devices import explain_out_of_memory
from specjax.engine.startup.loading import LoadedModel
from specjax.engine.stats import AcceptanceWatch, Totals
from specjax.engine.timing import Block, RoundTrace, Timing, run_timed
from specjax.errors import GenerationError, GrammarError, log_failure
from specjax.progress import progress_bar

log = logging.getLogger("specjax")

Answer = TypeVar("Answer")

_NOT_FINITE = (
    "The model's logits are not finite. The usual causes are float16, whose range is too small for many "
    'models (use dtype="bfloat16"), and a damaged file (download or convert the weights again).'
)


class _LaunchedRound(NamedTuple):
    """A round that the device is working on. Reading the arrays of its report waits for it."""

    entries: list[BatchEntry]
    report: Report
    timing: Timing | None

    @property
    def is_guided(self) -> bool:
        return any(slot.guide and max_gain for slot, _, max_gain in self.entries)


class Capturer(Protocol):
    """Keeps some of an engine's answers for learning. Neither method may wait or raise."""

    def admit(self, slot: Slot) -> bool:
        """Return whether the answer of a slot that has just been admitted is captured."""

    def read(self, entries: list[BatchEntry], report: Report) -> None:
        """Take in a round whose tokens the samples have been given."""


class Engine:
    """Runs continuous batching over one copy of the model. Call it from one thread at a time."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded, self.layout = loaded, loaded.layout
        self.runner = Runner(loaded.layout, loaded.models)
        self.scheduler = Scheduler(loaded.layout, loaded.config.enable_prefix_caching)
        self.totals = Totals.zero(loaded.layout.max_drafts)
        self.inputs = InputProcessor(loaded)
        self.prepare = self.inputs.prepare
        self.tracer: Callable[[RoundTrace], None] | None = None  # While it is set, no round runs ahead.
        self.capture: Capturer | None = None
        lookup = loaded.layout.policy.lookup
        self._corpus = Corpus(lookup) if lookup and lookup.corpus_tokens else None
        self._in_flight: _LaunchedRound | None = None
        self._no_drafts: list[list[int]] = [[]] * loaded.layout.num_slots
        self._aborted: deque[Request] = deque()
        drafter, given = loaded.models.drafter, loaded.config.speculative_config
        name = given and (given.model or f"the MTP layer of {loaded.config.model}")
        self._watch = AcceptanceWatch(name) if name and drafter is not None and drafter.uses_pick else None
        self.draft_length = self._new_draft_length()
        if loaded.layout.policy.synthetic_rates is not None:
            log.warning(
                "Synthetic acceptance keeps wrong drafts. It is for timing; the text is not the model's."
            )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: Request) -> None:
        for sample in request.samples:
            self.scheduler.add(sample)

    def abort(self, request: Request) -> None:
        """End a submitted request at the start of the next step.

        Any thread may call this, and so may the garbage collector in the middle of a step.
        """
        self._aborted.append(request)

    def step(self) -> None:
        """Advance by one round.

        An error in the host's work for one sample ends only that sample. If the step itself raises, every
        request has failed, and the engine has been reset and can be used again.
        """
        try:
            began = time.perf_counter()
            self._drop_aborted()
            self._start_guides(self.scheduler.running.values())
            if self._in_flight and self._in_flight.is_guided:
                self._read(self._in_flight)  # The next masks depend on this round's tokens.
                self._in_flight = None
            earlier, self._in_flight = self._in_flight, self._launch()
            if earlier:
                self._read(earlier)
            if self.tracer and self._in_flight:
                self._trace(self.tracer, self._in_flight, began)
            if not self.busy:
                self._ask(lambda length: length.save())
        except BaseException as error:
            interrupted = GenerationError("Another caller of this engine was interrupted. Try again.")
            self._restart(error if isinstance(error, Exception) else interrupted)
            raise

    def warm_up(self) -> None:
        """Compile and run every program that this engine can need, so that no request waits for a
        compilation.
        """
        programs = self.runner.programs
        calls = programs.all_calls
        advice = "Lower gpu_memory_utilization, max_num_seqs or max_num_batched_tokens"
        with explain_out_of_memory("warming up", advice), progress_bar("Compiling", len(calls)) as advance:
            programs.compile(calls, advance)
            self.runner.run_idle(calls)
            if self.layout.num_snapshots:
                self.runner.copy_recurrent(0, 0)
            self.runner.guide(0, Guidance.blank(self.layout))
            self.runner.wait()
        self.check_health()
        self.totals = Totals.zero(self.layout.max_drafts)

    def check_health(self) -> None:
        """Generate one token, and raise if that fails."""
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

    def swap_drafter(self, new: Drafter) -> None:
        """Draft from the next round on with the weights of `new`, which have the old ones' shapes.

        The drafter is changed in place, so that nothing keeps the old weights on the device. The keys and
        values that the old weights cached stay. They cost a little acceptance, and far less than a prefill.
        """
        models = self.loaded.models
        nnx.update(models.drafter, nnx.state(new))
        self.runner.programs.weights = jax.tree.leaves(models)
        self._ask(lambda length: length.forget_acceptance())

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
        """Guard the host's work for one sample, so that an error in it ends only that sample.

        The guarded code must not call the device, because a failed call loses the state of every request.
        """
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except GrammarError as error:
            log.warning("A request was aborted. %s", error)
            self._end(sample, error.with_traceback(None))
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            log_failure(log, error)
            failure = GenerationError(
                f"specjax failed on this request with {type(error).__name__}. See its log."
            )
            failure.__cause__ = error
            self.scheduler.remove(sample)
            sample.fail(failure)

    def _new_draft_length(self) -> DraftLength:
        if not self.layout.policy.adaptive:
            return DraftLength(self.loaded)
        return AutomaticDraftLength(self.loaded, self.runner.programs.token_buckets, self._watch)

    def _ask(self, question: Callable[[DraftLength], Answer]) -> Answer:
        """Call `draft_length`. N never changes the text, so an error there stops only the drafting."""
        try:
            if isinstance(self.draft_length, NoDrafts) and self.draft_length.rounds_left <= 0:
                self.draft_length = self._new_draft_length()
            return question(self.draft_length)
        except Exception:
            if not self.layout.policy.adaptive:
                raise
            self.draft_length = NoDrafts(self.loaded)
            log.exception("Choosing N failed, so the next %d rounds have no drafts.", NoDrafts.rounds_left)
            return question(self.draft_length)

    def _launch(self) -> _LaunchedRound | None:
        """Schedule a round, decide its drafts and start it on the device. Return None if nothing can run."""
        # A preempted sample resumes from the tokens that the host knows, so no round may be in flight then.
        scheduler, may_preempt = self.scheduler, self._in_flight is None
        schedule = scheduler.schedule(may_preempt, self._ask(lambda length: length.draft_rows()))
        if schedule is None:
            return None
        self._admit(schedule)
        self._start_guides(schedule.admitted)
        self._guide(schedule)
        if not (entries := schedule.entries):
            return None
        load = min(len(scheduler.running) + len(scheduler.waiting), self.layout.num_slots)
        decision = self._ask(lambda length: length.decide(schedule, load))
        plan = write_plan(self.layout, schedule, decision, self._corpus)
        drafting = sum(bool(max_gain and plan.max_drafts[slot.index] > 0) for slot, _, max_gain in entries)
        if self.tracer or decision.timed:
            report, timing = run_timed(self.runner, schedule, plan, drafting)
            if not timing.compiled:
                self._ask(lambda length: length.learn_timing(timing))
        else:
            report, timing = self.runner.run(plan, schedule.rows, drafting), None
        for index, row in schedule.snapshots:
            self.runner.copy_recurrent(index, row)
        return _LaunchedRound(entries, report, timing)

    def _admit(self, schedule: Schedule) -> None:
        """Copy the samples that have just been given a slot to the device."""
        for slot in schedule.admitted:
            with self._isolating(slot.sample):
                slot.captured = self.capture is not None and self.capture.admit(slot)
                described = self.runner.describe(slot)
            if slot.sample.completion:  # It failed, so its slot still holds the request before it.
                self.scheduler.withdraw(slot, schedule)
                continue
            self.runner.admit(slot, described)
            if slot.sample.first_scheduled is None:
                slot.sample.first_scheduled = time.monotonic()
                self.totals.count_prompt(len(slot.sample.tokens), slot.num_cached[0])

    def _start_guides(self, slots: Iterable[Slot]) -> None:
        """Give a guide to each slot whose next round may need masks.

        No round runs ahead of a guided one. So a thinking budget gets its guide only when it is nearly spent,
        and gives it up when the thinking has ended.
        """
        for slot in slots:
            if not slot.guide and slot.sample.needs_masks(slot.in_flight + slot.max_drafts):
                slot.guide = Guide(self.layout, slot.sample)

    def _guide(self, schedule: Schedule) -> None:
        """Have the guides check the waiting drafts, and send the device a mask for each row."""
        if not (entries := [entry for entry in schedule.entries if entry.slot.guide and entry.max_gain]):
            return
        draft = self.runner.state.draft
        tokens, counts, grades = (np.array(x).tolist() for x in (draft.tokens, draft.counts, draft.grades))
        for slot, _, max_gain in entries:
            assert slot.guide is not None
            drafts = tokens[slot.index][: counts[slot.index]]
            with self._isolating(slot.sample):
                block = slot.guide.walk(drafts, grades[slot.index], max_gain - 1)
            if slot.sample.completion:
                self.scheduler.withdraw(slot, schedule)
            else:
                self.runner.guide(slot.index, block)
                slot.guide = slot.guide if block.active else None

    def _read(self, launched: _LaunchedRound) -> list[Outcome]:
        """Wait for a round, give each sample its tokens, and free the slots of those that ended."""
        entries = [entry for entry in launched.entries if not entry.slot.sample.completion]
        if not entries:
            return []
        report, outcomes = launched.report, []
        tokens, emitted, verified, accepted, cached = (np.asarray(array).tolist() for array in report[:5])
        drafts = grades = self._no_drafts
        if any(entry.max_gain > 1 for entry in entries):
            drafts, grades = (np.asarray(array).tolist() for array in (report.drafts, report.grades))
        if any(slot.scores_prompt or slot.sample.request.params.logprobs is not None for slot, *_ in entries):
            report = jax.device_get(report._replace(captured=None))

        for entry in entries:
            slot, index = entry.slot, entry.slot.index
            slot.in_flight -= entry.max_gain
            new = tokens[index][: emitted[index]]
            outcome = Outcome(slot, new, verified[index], accepted[index], drafts[index], grades[index])
            with self._isolating(slot.sample):
                self._deliver(entry, outcome, report)
            if slot.sample.error:
                continue
            self.scheduler.publish(slot, cached[index])
            if outcome.tokens:
                outcomes.append(outcome)
                self._count(outcome)
            if slot.sample.completion:
                self.scheduler.remove(slot.sample)
                if self._corpus:
                    self._corpus.add(slot.sample.completion.token_ids, slot.sample.request.salt)
        if self.capture:
            self.capture.read(entries, launched.report)
        self._ask(lambda length: length.learn(outcomes))
        return outcomes

    def _deliver(self, entry: BatchEntry, outcome: Outcome, report: Report) -> None:
        """Pass a round's tokens and logprobs to one sample."""
        (slot, rows, max_gain), sample, tokens = entry, entry.slot.sample, outcome.tokens
        request, params, logprobs = sample.request, sample.request.params, None
        if NOT_FINITE in tokens:
            tokens = tokens[: tokens.index(NOT_FINITE)]
        prompt_rows = rows - max_gain if slot.scores_prompt else 0
        if prompt_rows and (top := params.prompt_logprobs) is not None:
            first = int(report.first_score[slot.index])
            request.prompt_logprobs += request.read_logprobs(report.scores, first, prompt_rows, top)
        if tokens:
            if params.logprobs is not None:
                first = int(report.first_score[slot.index]) + prompt_rows
                logprobs = request.read_logprobs(report.scores, first, len(tokens), params.logprobs)
            sample.extend(tokens, outcome.verified, outcome.accepted, logprobs)
        if len(tokens) < len(outcome.tokens) and not sample.completion:
            self._end(sample, GenerationError(_NOT_FINITE))

    def _count(self, outcome: Outcome) -> None:
        context = len(outcome.slot.sample.tokens) - len(outcome.tokens)
        self.totals.count_draft(outcome.verified, outcome.accepted, context)
        if self._watch and outcome.verified and outcome.grades[0] < MATCHED:
            self._watch.count(outcome.accepted > 0)

    def _trace(self, tracer: Callable[[RoundTrace], None], launched: _LaunchedRound, began: float) -> None:
        """Read a timed round at once, and report it to the tracer."""
        self._in_flight, timing = None, launched.timing
        assert timing is not None
        blocks = [
            Block(o.slot.sample, o.drafts[: o.verified], o.accepted, o.tokens) for o in self._read(launched)
        ]
        host = time.perf_counter() - began - timing.verify_seconds - timing.draft_seconds
        tracer(RoundTrace(timing.verify_seconds, timing.draft_seconds, host, timing.prompt_rows, blocks))

    def _restart(self, error: Exception) -> None:
        """Fail every request, and start again with an empty state.

        The old state may have been donated to a call that never returned, so none of it can be trusted.
        """
        samples = [*self.scheduler.running, *self.scheduler.waiting]
        preemptions = self.scheduler.num_preemptions
        self.scheduler = Scheduler(self.layout, self.loaded.config.enable_prefix_caching)
        self.scheduler.num_preemptions, self._in_flight = preemptions, None
        for sample in samples:
            if not sample.completion:
                sample.fail(error)
        self.runner.reset()
