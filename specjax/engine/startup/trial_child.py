"""The child process in which a card's trial runs (see `trial.py`).

Its arguments are the names of jobs. It prints each job's `Result` as a line of JSON.
"""

from __future__ import annotations

import faulthandler
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp

from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, model_spec
from specjax.engine.startup.devices import start_backend
from specjax.engine.startup.trial import GRAPHS, OUT_OF_MEMORY, READY, Result
from specjax_kernels.gpu import PallasBackend, trials

_SECONDS_A_JOB = 180
_MODEL = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "rope_theta": 1e6,
}


def texts(ops: PallasBackend) -> list[Any]:
    """Return the completions of a small random model that drafts for itself, to test HIP graphs.

    Generating them replays each compiled call on buffers whose contents change. A stale read in the drafter
    would leave the text alone and show only in the acceptance statistics, so the completions include those
    statistics.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        config = EngineConfig.of(
            model=folder,
            speculative_config={"model": folder, "num_speculative_tokens": 3},
            load_format="dummy",
            max_model_len=128,
            max_num_seqs=1,
            max_num_batched_tokens=4,
            num_gpu_blocks_override=16,
        )
        engine = Engine(*model_spec(config, ops=ops).load())
    requests = [
        engine.prepare(
            range(3 + 5 * seed), SamplingParams(temperature=seed / 2, top_k=50, seed=seed, max_tokens=48)
        )
        for seed in range(3)
    ]
    for request in requests:
        engine.submit(request)
    while engine.busy:
        engine.step()
    return [request.samples[0].completion for request in requests]


def _brief(error: Exception) -> str:
    """Describe an error in one short line. If it was caused by a lack of memory, describe that cause."""
    cause = error.__cause__ if OUT_OF_MEMORY in str(error.__cause__) else error
    return " ".join(f"{type(cause).__name__}: {cause}".split())[:200]


def _run(ops: PallasBackend, job: str) -> Result:
    if job == READY:
        jnp.ones(1 << 20).sum().block_until_ready()
        return Result(job=job)
    if job == GRAPHS:
        same = texts(replace(ops, graphs=False)) == texts(replace(ops, graphs=True))
        return Result(job=job, failure=None if same else "the text differed")
    name, tiling = job.split("/")
    try:
        trials.expected(name, ops.interpret)
    except Exception as error:
        return Result(job=job, reference_failure=_brief(error))
    return Result(job=job, **trials.measure(ops, name, int(tiling))._asdict())


def main(jobs: list[str]) -> None:
    ops = cast(PallasBackend, start_backend(reference=False))
    for job in jobs:
        # This ends the process if the job hangs.
        faulthandler.dump_traceback_later(_SECONDS_A_JOB, exit=True)
        try:
            result = _run(ops, job)
        except Exception as error:
            result = Result(job=job, failure=_brief(error))
        print(f"\n{result.model_dump_json()}", flush=True)
        if result.failure:  # After a fault, the device may fail every later job of this process too.
            break
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(sys.argv[1:])
