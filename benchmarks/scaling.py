"""How time and memory grow with ten times the context, and with ten times the batch. N is automatic."""

import argparse
import threading
import time

import numpy as np
import psutil
from common import EXAMPLES, SMALL, encode_sets, load, machine
from race import warm

from specjax import SamplingParams
from specjax.bench.measure import run_jobs

OUTPUT = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", help="their prompts are joined into one long text")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--drafter", default=f"{EXAMPLES}-eagle3")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    loaded = load(
        args.model, quantization="int8", max_num_seqs=64, speculative_config={"model": args.drafter}
    )
    text = [
        token for prompts in encode_sets(loaded, args.datasets, None).values() for p in prompts for token in p
    ]
    engine, process, peak = warm(loaded), psutil.Process(), [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    config, idle = loaded.models.target.config, process.memory_info().rss
    weights = sum(
        info.shape[0] * info.shape[1] for name, info in loaded.files.tensors.items() if "proj" in name
    )
    per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_size
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=OUTPUT, ignore_eos=True)
    cases = [(800, 1), (100, 6), (8000, 1), (100, 64)]  # The small ones first, since pages stay resident.
    seconds, memory = np.zeros((args.repeats, len(cases))), []
    for repeat in range(args.repeats):
        for index, (context, batch) in enumerate(cases):
            engine.reset_prefix_cache()
            jobs = [(text[i * context : (i + 1) * context], params) for i in range(batch)]
            seconds[repeat, index] = run_jobs(engine, jobs, batch).seconds
            memory.append(peak[0] - idle)

    print(f"{args.model}; {machine(loaded)}; {idle / 1e6:.0f} MB when idle\n")
    print(
        "| Context | Batch | Seconds | Multiply-adds, 10^9 | Peak over idle, MB | KV cache, MB |\n"
        + "|---" * 6
        + "|"
    )
    for index, (context, batch) in enumerate(cases):
        length, times = context + OUTPUT, seconds[:, index]
        work = batch * (length * weights + per_pair * length**2 / 2)
        cache = batch * sum(spec.sequence_bytes(length) for spec in loaded.layout.caches)
        cells = (
            f"{np.median(times):.1f} ({times.min():.1f}-{times.max():.1f})",
            work / 1e9,
            memory[index] / 1e6,
            cache / 1e6,
        )
        print("| {} | {} | {} | {:.0f} | {:.0f} | {:.0f} |".format(context, batch, *cells))


if __name__ == "__main__":
    main()
