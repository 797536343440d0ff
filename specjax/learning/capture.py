"""Capturing answers from the rounds that an engine runs anyway.

The engine's thread only queues a round's arrays, which are still on the device. Another thread copies them
and puts the answers together. Whatever does not fit within the bounds is dropped, so the engine never waits.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from concurrent import futures
from typing import Any

import numpy as np
import xxhash

from specjax.config import MAX_LOGPROBS
from specjax.decoding.plan import Report
from specjax.engine import LoadedModel
from specjax.engine.requests.request import Sample
from specjax.engine.scheduler import BatchEntry, Slot
from specjax.engine.startup.memory import held_capture_bytes
from specjax.learning.store import Notes, Store, size_of
from specjax.training.recorder import Answer
from specjax_kernels import PAGE_SIZE

log = logging.getLogger("specjax")

_MAX_ROWS, _MAX_PROMPT_ROWS = 2048, 1024  # Of a long text, the prompt's end and the reply's start are kept.
_SHORTEST_REPLY = 4  # A shorter one has hardly a place to draft from.
_MEMORY_BYTES = 1 << 30  # For the answers that are not on the disk yet, over all replicas.
_PREFIX_BYTES = 128 << 20  # For each replica's states of recent pages.
# Waking the copier costs the engine more than a small round's copy does, so it gets several rounds at once.
_BATCH_ROUNDS, _BATCH_BYTES = 32, 1 << 19


class _Recording:
    """One sample's rows, from position `first` on. The engine's thread makes it, and the copier fills it."""

    def __init__(self, sample: Sample, cached: int, width: int, top: int) -> None:
        request = sample.request
        self.sample, self.first = sample, max(len(request.prompt) - _MAX_PROMPT_ROWS, 0)
        rows = min(request.max_length - self.first, _MAX_ROWS)
        self.features = np.zeros((rows, width), np.float16)  # The system supplies a page at its first use.
        self.top_ids, self.top_probs = np.zeros((rows, top), np.int32), np.zeros((rows, top), np.float16)
        # The positions whose states are known. A prefix hit skips those before `begin`.
        self.begin = self.end = max(cached, self.first)
        self.was_cut = False  # Whether it had to end early, for lack of room.
        self.size = size_of(Answer(np.empty(rows, np.int32), self.features, self.top_ids, self.top_probs))

    def put(self, whole: np.ndarray, end: int, rows: np.ndarray) -> None:
        """Store those of `rows` that lie within the recording. Their positions stop just before `end`."""
        start = end - len(rows) - self.first
        low, high = max(start, 0), min(start + len(rows), len(whole))
        if low < high:
            whole[low:high] = rows[low - start : high - start]


_Round = tuple[Report, dict[int, _Recording]]  # A report, and the recording of each slot in it.


class Capture:
    """The engine's `Capturer`. It captures every answer for which there is room, unless it has a salt."""

    def __init__(self, loaded: LoadedModel, store: Store) -> None:
        layout, target = loaded.layout, loaded.models.target
        self._store, self._vocab = store, layout.vocab_size
        self._width = len(layout.captured_taps) * target.config.hidden_size
        self._max_held, self._replicas = held_capture_bytes(layout, target), loaded.config.data_parallel_size
        self._open: dict[Sample, _Recording] = {}
        self._rounds: list[_Round] = []  # Those that the copier has not been given yet.
        self._copier = futures.ThreadPoolExecutor(1, "specjax-capture")
        self._last: list[futures.Future[None]] = []
        # Each count of bytes is raised by one thread alone, so none needs a lock.
        self._reserved = self._released = self._queued = self._submitted = self._copied = 0
        self._pages: OrderedDict[bytes, np.ndarray] = OrderedDict()  # By digest, the latest used last.
        self._has_failed = False

    def admit(self, slot: Slot) -> bool:
        sample, request = slot.sample, slot.sample.request
        if sample.first_scheduled is not None:  # It was preempted, and goes on as it began.
            return sample in self._open
        is_short = request.max_length - len(request.prompt) < _SHORTEST_REPLY
        if request.salt or slot.scores_prompt or is_short or not self._store.wants_more:
            return False
        recording = _Recording(sample, slot.num_cached[0], self._width, min(MAX_LOGPROBS, self._vocab))
        own = self._reserved - self._released + recording.size
        if self._replicas * own + self._store.unwritten_bytes > _MEMORY_BYTES:
            self._store.count_dropped()
            return False
        self._reserved += recording.size
        self._open[sample] = recording
        return True

    def read(self, entries: list[BatchEntry], report: Report) -> None:
        if not self._open:
            return
        assert report.captured is not None
        present = {slot.index: self._open[slot.sample] for slot, _, _ in entries if slot.sample in self._open}
        size = report.captured.features.nbytes
        ended = [x for x in self._open.values() if x.sample.completion or self._is_full(x)]
        if present and self._queued - self._copied + size > self._max_held:
            # Without this round, these answers cannot go on. They are kept as far as they have come.
            for recording in present.values():
                recording.was_cut = True
            ended, present = list({*ended, *present.values()}), {}
        for recording in ended:
            del self._open[recording.sample]
        if present:
            self._rounds.append((report, present))
            self._queued += size
        size = self._queued - self._submitted
        if ended or len(self._rounds) >= _BATCH_ROUNDS or size >= _BATCH_BYTES:
            self._last = [self._copier.submit(self._copy, self._rounds, size, ended)]
            self._rounds, self._submitted = [], self._queued

    def drain(self) -> None:
        """Wait until the store has the answers that have ended."""
        futures.wait(self._last, timeout=10)

    @staticmethod
    def _is_full(recording: _Recording) -> bool:
        return len(recording.sample.tokens) >= recording.first + len(recording.features)

    def _copy(self, rounds: list[_Round], size: int, ended: list[_Recording]) -> None:
        try:
            for report, present in rounds:
                self._copy_round(report, present)
            for recording in ended:
                self._finish(recording)
        except Exception:
            if not self._has_failed:
                log.exception("Capturing an answer failed. Serving goes on, and this is not logged again.")
            self._has_failed = True
        finally:
            self._copied += size
            self._released += sum(recording.size for recording in ended)

    def _copy_round(self, report: Report, present: dict[int, _Recording]) -> None:
        assert report.captured is not None
        features, starts, kept = map(np.asarray, report.captured)
        cached, emitted, first_score = map(np.asarray, (report.cached, report.emitted, report.first_score))
        ids, logprobs = np.asarray(report.scores.ids), np.asarray(report.scores.logprobs)
        for index, recording in present.items():
            end, start, score = int(cached[index, 0]), starts[index], first_score[index]
            if end - kept[index] > recording.end:  # A round is missing.
                continue
            recording.put(recording.features, end, features[start : start + kept[index]])
            recording.end = max(recording.end, end)
            # The new tokens end with the anchor, which the cache lacks. Column 0 is the token itself.
            scored = slice(score, score + emitted[index]), slice(1, None)
            recording.put(recording.top_ids, end + 1, ids[scored])
            recording.put(recording.top_probs, end + 1, np.exp(logprobs[scored]))

    def _finish(self, recording: _Recording) -> None:
        sample, request, first = recording.sample, recording.sample.request, recording.first
        end = min(len(sample.tokens), recording.end + 1, first + len(recording.features))
        if sample.error or end - len(request.prompt) < _SHORTEST_REPLY:
            return self._store.count_dropped(recording.was_cut)
        self._share_pages(recording, end - 1)
        rows, params = slice(recording.begin - first, end - first), request.params
        answer = Answer(
            np.array(sample.tokens[recording.begin : end], np.int32),
            *(x[rows] for x in (recording.features, recording.top_ids, recording.top_probs)),
        )
        answer.features[-1] = 0
        digest = xxhash.xxh3_64_intdigest(np.array(request.prompt, np.int32).tobytes())
        top_k = params.top_k if 0 < params.top_k < self._vocab else 0
        filters = np.array([params.temperature, top_k, max(params.top_p, 1e-20), params.min_p], np.float32)
        notes: Any = np.uint64(digest), np.int32(recording.begin), sample.key, filters
        self._store.add(answer, Notes(*notes))

    def _share_pages(self, recording: _Recording, end: int) -> None:
        """Fill in a prefix hit's states from earlier answers, and keep those before `end` for later ones.

        If no captured answer had the prefix, the recording stays without it, and has that much less context.
        """
        digests, pages, first = recording.sample.digests, self._pages, recording.first
        while recording.begin > first and (digest := digests[recording.begin // PAGE_SIZE - 1]) in pages:
            recording.put(recording.features, recording.begin, pages[digest])
            recording.begin = max(recording.begin - PAGE_SIZE, first)
        # A text's first pages are the likeliest to be shared, so they are the last to be forgotten.
        for page in reversed(range(-(-recording.begin // PAGE_SIZE), min(end // PAGE_SIZE, len(digests)))):
            if digests[page] not in pages:
                pages[digests[page]] = recording.features[page * PAGE_SIZE - first :][:PAGE_SIZE].copy()
            pages.move_to_end(digests[page])
        while len(pages) * PAGE_SIZE * self._width * 2 > _PREFIX_BYTES:
            pages.popitem(last=False)
