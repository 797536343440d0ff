"""Whether a step's time follows the experts that are active, or all of them. The weights are random."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from common import load, machine, spread

from specjax import SamplingParams
from specjax.bench.measure import run_jobs
from specjax.engine import Engine

SIZES = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "moe_intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()

    engines = {}
    for experts, active in ((16, 4), (128, 4), (16, 16), (128, 16)):
        with tempfile.TemporaryDirectory() as folder:
            config = SIZES | {"num_experts": experts, "num_experts_per_tok": active}
            (Path(folder) / "config.json").write_text(json.dumps(config))
            loaded = load(folder, load_format="dummy", max_model_len=64, max_num_batched_tokens=1)
        engines[experts, active] = Engine(loaded)
        engines[experts, active].warm_up()

    job = [1], SamplingParams(seed=0, max_tokens=32)
    times: dict[tuple[int, int], list[float]] = {key: [] for key in engines}
    for _ in range(args.repeats):
        for key, engine in engines.items():
            times[key].append(run_jobs(engine, [job]).seconds_per_round or 0)
    print(f"{machine(loaded)}\n\n| Experts | Active | A step, ms | Against the first |\n|---|---|---|---|")
    for (experts, active), seconds in times.items():
        ratios = [ours / first for ours, first in zip(seconds, times[16, 4], strict=True)]
        print(f"| {experts} | {active} | {1e3 * statistics.median(seconds):.1f} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
