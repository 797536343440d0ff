"""The thread on which a server learns while it serves."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from specjax.errors import SpecjaxError
from specjax.learning.learner import LEAST_ANSWERS, LEAST_HELD_OUT, Learner, OnEach
from specjax.learning.process import Pace
from specjax.training.traffic import HELD_OUT, TRAINING, count_answers

log = logging.getLogger("specjax")

NEW_ANSWERS = 200  # An attempt waits for this many, and for more after attempts that led to no swap.
_MOST_DOUBLINGS = 2
# After attempts without a swap, the server also rests for up to this many times as long as the last took.
_LONGEST_REST = 16
_POLL_SECONDS = 1


def learn_in_background(learner: Learner, on_each: OnEach, is_busy: Callable[[], bool]) -> None:
    """Start a thread that follows an operator's choice and learns when due, until the learner closes."""
    settings = learner.settings

    def run() -> None:
        reported, rests_until = None, 0.0
        while not learner.closing.wait(_POLL_SECONDS):
            try:
                learner.store.flush_if_due()
                learner.follow(on_each)
                if time.monotonic() > rests_until and is_due(learner):
                    log.info("Learning from the captured answers.")
                    pace = Pace(is_busy, settings.learn_time_share) if settings.learn_device is None else None
                    seconds = learner.learn(on_each, pace=pace).seconds
                    rests_until = time.monotonic() + seconds * min(
                        2**learner.state.refusals - 1, _LONGEST_REST
                    )
                reported = None
            except Exception as error:
                if reported != str(error):
                    log.warning(
                        "Serving goes on without learning. %s",
                        error,
                        exc_info=not isinstance(error, SpecjaxError),
                    )
                reported = str(error)

    threading.Thread(target=run, name="specjax-learn", daemon=True).start()


def is_due(learner: Learner) -> bool:
    state, store = learner.state, learner.store
    shards = store.shards(TRAINING)
    new = count_answers(shard for shard in shards if shard.number > state.tried_through)
    # The long answers of a wide model may fill the disk's bound before there are that many.
    fills_store = store.is_nearly_full and new == count_answers(shards) >= LEAST_ANSWERS
    has_enough = fills_store or new >= NEW_ANSWERS << min(state.refusals, _MOST_DOUBLINGS)
    return has_enough and count_answers(store.shards(HELD_OUT)) >= LEAST_HELD_OUT and not state.paused
