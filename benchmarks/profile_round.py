"""Times a GPU's rounds for Qwen3-8B's shapes with random weights, and lists the kernels that they run.

python benchmarks/profile_round.py --drafters dflash eagle3 --batches 1 32
"""

from __future__ import annotations

import argparse
import gc
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.bench.check import models
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, model_spec
from specjax_kernels.platforms import describe_devices

_ROUNDS, _REPEATS = 16, 5
_SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 4.0}


def steps(engine: Engine) -> float:
    """Seconds a round."""
    engine.runner.wait()
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        engine.step()
    engine.runner.wait()
    return (time.perf_counter() - start) / _ROUNDS


def kernels(engine: Engine) -> list[tuple[str, float, float]]:
    """Each kernel's name, with its launches and its seconds in a round."""
    launches: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            steps(engine)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if plane.name.startswith("/device")]
    for line in (line for plane in planes for line in plane.lines if line.name.startswith("Stream")):
        for event in line.events:
            name = re.sub(r"[_.]+\d+$", "", event.name)[:70]
            launches[name] += 1
            nanoseconds[name] += int(event.duration_ns)
    return [(name, launches[name] / _ROUNDS, ns / 1e9 / _ROUNDS) for name, ns in nanoseconds.most_common()]


def measure(engine: Engine, name: str, batch: int, args: argparse.Namespace) -> None:
    params = SamplingParams(
        temperature=args.temperature, top_k=20, top_p=0.95, seed=0, max_tokens=None, ignore_eos=True
    )
    prompts = np.random.default_rng(0).integers(engine.layout.vocab_size, size=(batch, args.context))
    requests = [engine.prepare(prompt.tolist(), params) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    while any(len(request.samples[0].tokens) == args.context for request in requests):
        engine.step()
    times = [1e3 * steps(engine) for _ in range(_REPEATS + 1)][1:]
    found = kernels(engine)
    assert not any(request.finished for request in requests)
    print(
        f"{name}, batch {batch}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f}), "
        f"{1e3 * sum(row[2] for row in found):.2f} ms in {sum(row[1] for row in found):.0f} kernels"
    )
    for kernel, launches, seconds in found[: args.kernels]:
        print(f"    {1e6 * seconds:8.0f} us {launches:6.1f} x {kernel}", flush=True)
    for request in requests:
        engine.abort(request)
    engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafters", nargs="*", default=["dflash", "dspark", "eagle3"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--quantization")
    parser.add_argument("--kernels", type=int, default=12, help="How many to list.")
    parser.add_argument("--small", action="store_true", help="A tiny model, to try the script.")
    args = parser.parse_args()

    target, length = None, args.context + 1024
    with tempfile.TemporaryDirectory() as folder:
        model, drafters = models.write_configs(Path(folder), models.SMALL if args.small else models.QWEN3_8B)
        for name in ["plain", *args.drafters]:
            speculative: dict[str, Any] | None = None if name == "plain" else drafters[name] | _SYNTHETIC
            config = EngineConfig.of(
                model=model,
                speculative_config=speculative,
                load_format="dummy",
                quantization=args.quantization,
                max_model_len=length,
                max_num_seqs=max(args.batches),
                max_num_batched_tokens=max(args.batches) * (models.NUM_DRAFTS + 1),
                num_gpu_blocks_override=max(args.batches) * (length // 16 + 2),
                enable_prefix_caching=False,
            )
            [loaded] = model_spec(config).load(target=target)
            target, engine = loaded.models.target, Engine(loaded)
            engine.warm_up()
            for batch in args.batches:
                measure(engine, name, batch, args)
            del loaded, engine
            gc.collect()
    print(describe_devices()[0])


if __name__ == "__main__":
    main()
