"""Compile the published pairs at full size with AMD's compiler, and print the table in docs/rocm.md.

    python tests/compile_pairs.py RESULTS.jsonl

It takes about an hour of one core, and goes on from what the file holds. The tests run `count` on few layers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pairs

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

PROMPT = 512
ONE_CARD = {"tensor_parallel_size": 1, "quantization": "mxfp4"}
CASES = [
    *((name, method, "mi355x" if name == "MiniMax-M3" else "mi300x", {}) for name, method in pairs.PAIRS),
    ("Qwen3.5-27B", "dflash", "mi355x", ONE_CARD),
    ("Qwen3.5-27B", "dflash", "r9700", ONE_CARD),
]


def count(card, settings, rounds=("decoding", "prefill")):
    """The census of each kind of round. With automatic N, decoding includes the call of a plain round."""
    from compile_rocm import programs_for

    from specjax.bench import census
    from specjax.engine.programs import Call

    programs = programs_for(card, **settings)
    calls = {"decoding": programs.lone_request(), "prefill": programs.lone_request(PROMPT)}
    calls["plain"] = [Call("plain", width) for width in programs.plain_buckets[:1]]
    return {name: census.of_calls(programs, calls[name]) for name in rounds if calls[name]}


def _count_case(index):
    name, method, card, changes = CASES[index]
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = pairs.write(Path(folder), name, method) | changes
        for depth in (7, "auto"):
            settings["speculative_config"]["num_speculative_tokens"] = depth
            for kind, counts in count(card, settings, ("decoding", "prefill", "plain")).items():
                figures[f"{kind} {depth}"] = counts.figures() | {"copies": counts.copies}
    return {"index": index, "devices": settings["tensor_parallel_size"], "figures": figures}


def _row(result):
    (name, method, card, changes), figures = CASES[result["index"]], result["figures"]
    kinds = "decoding 7", "prefill 7", "decoding auto", "prefill auto", "plain auto"
    cells = [
        f"{name}{' in MXFP4' * bool(changes)}",
        method,
        f"{result['devices']} x {card.upper()}",
        *(figures[kind]["launches"] for kind in kinds),
        round(figures["decoding 7"]["bytes_written"] / 1e6),
        *(sum(each[key] for each in figures.values()) for key in ("host_waits", "weight_or_cache_copies")),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(path, index=None):
    """Each pair gets a process of its own, since the compiler does not give its memory back."""
    if index is not None:
        result = _count_case(int(index))
        with Path(path).open("a") as file:
            print(json.dumps(result), file=file)
        return

    def results():
        return {row["index"]: row for row in map(json.loads, Path(path).read_text().splitlines())}

    Path(path).touch()
    for index in range(len(CASES)):
        if index not in results():
            subprocess.run([sys.executable, __file__, path, str(index)], check=True)
        print(_row(results()[index]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
