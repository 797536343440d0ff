"""Compile the published pairs at full size with AMD's compiler, and print the table in docs/rocm-counts.md.

    PYTHONPATH=benchmarks python tests/helpers/compile_pairs.py RESULTS.json

It takes about an hour of one core, and goes on from what the file holds. The tests run `count` on few layers.
"""

import json
import sys
import tempfile
from pathlib import Path

import pairs
from compile_rocm import programs_for

from specjax.bench import hlo_counts
from specjax.engine.programs import Call

PROMPT = 512
TARGETS = pairs.TARGETS | pairs.OTHER_TARGETS
ONE_CARD = {"tensor_parallel_size": 1, "quantization": "mxfp4"}
CASES = [
    *((name, "mtp", "mi355x", {}) for name in ("DeepSeek-V3.2", "GLM-5", "GLM-5.2")),
    *((name, method, "mi355x" if name == "MiniMax-M3" else "mi300x", {}) for name, method in pairs.PAIRS),
    ("Qwen3.5-27B", "dflash", "mi355x", ONE_CARD),
    ("Qwen3.5-27B", "dflash", "r9700", ONE_CARD),
    *(("Qwen2.5-7B", "draft_model", card, {}) for card in ("mi355x", "r9700")),
    *(("Mistral-7B-v0.3", "eagle3", card, {}) for card in ("mi355x", "r9700")),
    ("Mistral-7B-v0.1", "eagle3", "r9700", {}),
    ("Qwen3.8-27B", "dflash2", "mi355x", {}),
    ("Qwen3.8-27B", "dflash2", "r9700", ONE_CARD),
    ("Qwen3.8-2.4T-A95B", "mtp", "mi355x", {"quantization": "mxfp4"}),
    *(
        (name, method, card, {})
        for name, card in (("gpt-oss-120b", "mi355x"), ("gpt-oss-20b", "mi355x"), ("gpt-oss-20b", "r9700"))
        for method in ("eagle3", "dflash")
    ),
]


def count(card, settings, rounds=("decoding", "prefill")):
    """The counts of each kind of round. Only automatic N has a plain one."""
    programs = programs_for(card, **settings)
    calls = {"decoding": programs.lone_request(), "prefill": programs.lone_request(PROMPT)}
    calls["plain"] = [Call("plain", width) for width in programs.plain_buckets[:1]]
    return {name: hlo_counts.of_calls(programs, calls[name]) for name in rounds if calls[name]}


def _count_case(name, method, card, changes):
    """A plain round runs the target alone, so it is compiled with the target's first drafter only."""
    is_first = method == pairs.METHODS.get(name, [method])[0]
    rounds = ("decoding", "prefill", "plain")[: 2 + (bool(changes) or is_first)]
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = pairs.write(Path(folder), name, method) | changes
        for num_drafts in (7, "auto"):
            settings["speculative_config"]["num_speculative_tokens"] = num_drafts
            for kind, counts in count(card, settings, rounds).items():
                figures[f"{kind} {num_drafts}"] = counts.figures() | {"copies": counts.copies}
    return figures


def _row(name, method, card, changes, figures):
    devices = changes.get("tensor_parallel_size", TARGETS[name][1])
    cells = [
        name + " in MXFP4" * bool(changes),
        method,
        f"{devices} x {card.upper()}",
        *(figures[kind]["launches"] for kind in ("decoding 7", "prefill 7", "decoding auto", "prefill auto")),
        round(figures["decoding 7"]["bytes_written"] / 1e6),
        *(sum(each[key] for each in figures.values()) for key in ("host_waits", "weight_or_cache_copies")),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(path):
    results = json.loads(path.read_text()) if path.exists() else {}
    for name, method, card, changes in CASES:
        key = json.dumps([TARGETS[name], method, card, changes])  # Two targets have the same shapes.
        if key not in results:
            results[key] = _count_case(name, method, card, changes)
            path.write_text(json.dumps(results))
        print(_row(name, method, card, changes, results[key]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
