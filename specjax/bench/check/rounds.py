"""Timing whole rounds in the real engine, at batch size 1, on a model with random weights."""

from __future__ import annotations

import gc
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from specjax.bench import hlo_counts
from specjax.bench.check.models import NUM_DRAFTS, write_configs
from specjax.bench.measure import Run, run_jobs
from specjax.checkpoint import weight_bytes
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, model_spec
from specjax.models import Target
from specjax_kernels import Backend

# Random drafters are hardly ever right, so acceptance is simulated, with this mean accepted length.
_ACCEPTED_LENGTH = 4.0


class Rounds:
    """The checks of whole rounds. Call `plain` first, since the others are compared with its results.

    Each engine's token budget is the width of its round, so that prompts go through the same bucket and only
    that bucket is compiled.
    """

    def __init__(self, ops: Backend, folder: Path, sizes: dict[str, int], devices: int) -> None:
        self._folder, self._drafters = write_configs(folder, sizes)
        self._devices, self._small = devices, sizes["hidden_size"] < 1024
        self._prompts = np.random.default_rng(0).integers(sizes["vocab_size"], size=(32, 512)).tolist()
        self._ops = ops
        self._target: Target | None = None

    def plain(self) -> dict[str, Any]:
        """Time a step of plain decoding, and keep its texts for `flips`."""
        engine = self._engine(None)
        self._step = self._time(engine).seconds_per_round or float("nan")
        self._texts = self._short_texts(engine)
        return {
            "milliseconds": 1e3 * self._step,
            "gigabytes_per_second": self._step_bytes / self._step / 1e9,
            # The checksum should not change from run to run, or with HIP graphs.
            "text_checksum": f"{zlib.crc32(np.array(self._texts, np.int32).tobytes()):08x}",
            **self._counts(engine),
        }

    def drafted(self, drafter: str) -> dict[str, Any]:
        """Time a round with the named drafter, in milliseconds and as a multiple of a plain step."""
        synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": _ACCEPTED_LENGTH}
        run = self._time(engine := self._engine(self._drafters[drafter] | synthetic))
        seconds = run.seconds_per_round or float("nan")
        return {
            "milliseconds": 1e3 * seconds,
            "plain_steps": seconds / self._step,
            "synthetic_accepted_length": run.traces[0].stats.mean_accepted_length,
            **self._counts(engine),
        }

    def flips(self) -> dict[str, Any]:
        """Count the texts in which rounding flips a near-tie, so that they differ from plain decoding's.

        Each pair of texts is compared up to its first difference, and `tokens` counts the tokens compared.
        Random weights make near-ties more common than they are in a real model.
        """
        same = np.equal(self._texts, self._short_texts(self._engine(self._drafters["ngram"])))
        flipped = ~same.all(axis=1)
        return {
            "flips": int(flipped.sum()),
            "tokens": int(np.where(flipped, same.argmin(axis=1) + 1, same.shape[1]).sum()),
        }

    def _engine(self, speculative: dict[str, Any] | None) -> Engine:
        """Build and compile an engine. All the engines share one copy of the target's weights."""
        gc.collect()  # The device may not have room for the previous engine's drafter as well.
        config = EngineConfig.of(
            model=self._folder,
            speculative_config=speculative,
            load_format="dummy",
            tensor_parallel_size=self._devices,
            max_model_len=1024,
            max_num_batched_tokens=NUM_DRAFTS + 1 if speculative else 1,
            num_gpu_blocks_override=64,
            enable_prefix_caching=False,
        )
        spec = model_spec(config, ops=self._ops)
        [loaded] = spec.load(target=self._target)
        self._target = loaded.models.target
        self._step_bytes = weight_bytes(spec.target.read_each_pass, spec.precision)
        engine = Engine(loaded)
        engine.warm_up()
        return engine

    def _counts(self, engine: Engine) -> dict[str, int]:
        """Count a round's launches and host waits, as `benchmarks/compile_rocm.py` does. A CPU has none."""
        programs = engine.runner.programs
        return {} if self._ops.on_host else hlo_counts.of_calls(programs, programs.lone_request()).figures()

    def _time(self, engine: Engine) -> Run:
        prompt, tokens = (self._prompts[0][:32], 32) if self._small else (self._prompts[0], 256)
        return run_jobs(engine, [(prompt, SamplingParams(temperature=0, max_tokens=tokens))])

    def _short_texts(self, engine: Engine) -> list[list[int]]:
        params = SamplingParams(temperature=0, max_tokens=32)
        jobs = [(prompt[:8], params) for prompt in self._prompts[: 4 if self._small else None]]
        return [trace.token_ids for trace in run_jobs(engine, jobs).traces]
