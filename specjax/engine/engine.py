"""The loop: launch the next round, then read the one before it."""

from __future__ import annotations

import logging
import operator
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from specjax.config import SamplingParams
from specjax.decoding.round import Plan, Report
from specjax.engine.devices import explaining_exhaustion
from specjax.engine.loading import Parts
from specjax.engine.request import Request, Sample
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler, Turn
from specjax.engine.totals import Totals
from specjax.engine.watch import AcceptanceWatch
from specjax.errors import InputError
from specjax.outputs import Delta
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
        self._seeds = random.Random(parts.config.seed)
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

    def prepare(
        self, prompt: Iterable[int], params: SamplingParams, on_delta: Callable[[Delta], None] | None = None
    ) -> Request:
        """Check a request without starting it. The device would clamp a bad id or length in silence."""
        tokens, max_len = self.token_ids("prompt", prompt), self.layout.max_len
        self.check_length(len(tokens))
        if params.stop and self.parts.tokenizer is None:
            raise InputError(
                "Stop strings need a tokenizer, and this model has none. Use stop_token_ids.", "stop"
            )
        self.token_ids("logit_bias", params.logit_bias)
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids))
        if not params.ignore_eos:
            stop_ids |= self.parts.eos_token_ids
        max_length = min(len(tokens) + (params.max_tokens or max_len), max_len)
        cap = params.max_speculative_tokens
        depth = self.layout.depth if cap is None else min(cap, self.layout.depth)
        request = Request(tokens, params, max_length, depth, stop_ids, self.parts.tokenizer, on_delta)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request.samples = [Sample(request, index, seed, self.layout.depth) for index in range(params.n)]
        return request

    def check_length(self, length: int) -> None:
        if not length:
            raise InputError("The prompt is empty. Give at least one token.", "prompt")
        if length >= (max_len := self.layout.max_len):
            raise InputError(
                f"The prompt has {length} tokens, which leaves no room for output in a context of "
                f"{max_len}. Shorten it, or raise max_model_len if the model allows.",
                "prompt",
            )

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

    def token_ids(self, field: str, values: Iterable[int]) -> list[int]:
        """`values`, if each is in the vocabulary."""
        name = "The prompt" if field == "prompt" else field
        try:
            tokens = [operator.index(value) for value in values]
        except TypeError:
            raise InputError(f"{name} must be a flat list of whole numbers, as token ids.", field) from None
        vocab = self.layout.vocab_size
        if (bad := next((token for token in tokens if not 0 <= token < vocab), None)) is not None:
            raise InputError(
                f"{name} has the token id {bad}, but this model's ids run from 0 to {vocab - 1}.", field
            )
        return tokens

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
