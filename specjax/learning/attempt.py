"""The process of one attempt to learn. It judges the served drafter, trains it, and judges the result.

A crash or a lack of memory here cannot touch the engine, and it can be stopped while the engine works.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any, cast

import jax

from specjax.checkpoint import Checkpoint, load_weights
from specjax.config import EngineConfig
from specjax.drafters import choose_method
from specjax.engine import model_spec
from specjax.engine.startup.devices import explain_out_of_memory
from specjax.errors import SpecjaxError
from specjax.learning.fine_tuning import fine_tune
from specjax.learning.gate import Replay, is_better, served_drafts
from specjax.learning.process import OUTCOME_MARK, Job, Outcome
from specjax.training.answers import Corpus

_MOST_STEPWISE_DRAFTS = 7  # Each further position costs a pass in training, and is seldom reached.
_NATIVE_RATE_FACTOR = 0.2  # A layer that came with its target has been trained far longer than others.
_SPARE_SECONDS = 3
_CARD = """# A drafter that has learned from traffic

It drafts for {target}, and began as {original}. Its weights have learned from what users wrote and were told,
and may reveal that. Keep it as private as the traffic.
"""


def attempt(job: Job) -> Outcome:
    """Write a candidate to `job.out`, and compare it with the version that it was trained from."""
    spec = model_spec(config := EngineConfig.of(**job.engine))
    assert config.speculative_config and spec.drafter_spec and spec.drafter_spec.versions
    layout, files, versions = spec.layout, spec.files, spec.drafter_spec.versions
    base = Checkpoint.open(job.base) if job.base else versions.original
    tables = load_weights(
        spec.target.tables, files.name, files.tensors, layout.ops, spec.precision, ".*", layout.placement
    )
    began, replay = time.time(), Replay(layout, tables, Corpus(job.held_out))
    before = replay.count(cast(Any, versions.load(base)))
    # Judging the candidate takes no longer than this did.
    deadline = (job.deadline or float("inf")) - (time.time() - began) - _SPARE_SECONDS

    recipe, num_drafts = choose_method(config.speculative_config).recipe, served_drafts(layout)
    assert recipe is not None
    recipe = recipe._replace(
        num_drafts=min(num_drafts, _MOST_STEPWISE_DRAFTS) if layout.policy.stepwise else num_drafts
    )
    rate_factor = job.rate_factor * (_NATIVE_RATE_FACTOR if versions.original is files else 1)
    tuned = fine_tune(spec, versions, base, recipe, Corpus(job.training), rate_factor, deadline)
    if tuned.diverged:
        return Outcome(steps=tuned.steps, diverged=True, failure="The loss stopped being finite.")
    card = _CARD.format(target=files.name, original=versions.original.name)
    versions.write(job.out, base, tuned.weights, tuned.ids, card)
    after = replay.count(cast(Any, versions.load(Checkpoint.open(str(job.out)))))
    return Outcome(
        steps=tuned.steps,
        before=before.accepted_length,
        after=after.accepted_length,
        is_better=is_better(before, after, replay.notes.prompt_digests),
    )


def _exit_with_parent() -> None:
    """The parent holds the other end of the standard input, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    job = Job.model_validate_json(sys.argv[-1])
    for platform in ("cuda", "rocm") if job.device is not None else ():
        jax.config.update(f"jax_{platform}_visible_devices", str(job.device))
    try:
        with explain_out_of_memory("training", "Lower gpu_memory_utilization or set learn_device"):
            outcome = attempt(job)
    except SpecjaxError as error:
        outcome = Outcome(failure=str(error))
    print(f"\n{OUTCOME_MARK}{outcome.model_dump_json()}", flush=True)
    os._exit(0)  # Tearing JAX down would only keep the parent waiting.


if __name__ == "__main__":
    main()
