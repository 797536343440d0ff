"""Compile one round of one request with AMD's compiler, from the configs alone, and count what it does.

    python benchmarks/compile_rocm.py Qwen/Qwen3-8B --device mi300x \\
        --speculative-config '{"model": "z-lab/Qwen3-8B-DFlash-b16", "num_speculative_tokens": 7}'

It needs no GPU. The calls are the engine's own, with specjax's XLA settings. Sampling values are arrays in
those calls, so they change no count. Nothing is run, so these are counts and not times.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import rocm_compiler

from specjax import SamplingParams, SpecjaxError
from specjax.bench import hlo_counts
from specjax.config import EngineConfig
from specjax.engine import model_spec
from specjax.engine.programs import Call, Programs


def programs_for(card: str, **settings: Any) -> Programs:
    """Those of an engine with these settings."""
    config = EngineConfig.of(load_format="dummy", **settings)
    devices = rocm_compiler.devices(card, config.tensor_parallel_size)
    return model_spec(config, card=card, devices=devices).abstract_programs()


def _dump(programs: Programs, calls: list[Call], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("[0-9][0-9][0-9]-*.hlo"):
        stale.unlink()
    for index, call in enumerate(calls):
        (folder / f"{index:03}-{call.name}-{call.width}.hlo").write_text(programs.compiled(call).as_text())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="A Hugging Face id or a folder. Only its config is read.")
    parser.add_argument("--device", required=True, type=str.lower, choices=rocm_compiler.NAMES)
    parser.add_argument("--speculative-config", "-sc")
    parser.add_argument("--tensor-parallel-size", "-tp", type=int)
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--top-k", type=int, default=0)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--prefill", type=int, default=0, metavar="TOKENS", help="The round that takes in a prompt."
    )
    which.add_argument("--all-programs", action="store_true", help="Each call that a warm-up compiles.")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="Write the optimised HLO of each call launched."
    )
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = _parse()
    if args.prefill < 0:
        raise SpecjaxError("--prefill is the length of a prompt, so it must be positive.")
    SamplingParams(temperature=args.temperature, top_p=args.top_p, top_k=args.top_k)
    given = {name: value for name, value in vars(args).items() if value is not None}
    programs = programs_for(
        args.device, **{name: given[name] for name in given.keys() & EngineConfig.model_fields}
    )
    calls = programs.all_calls if args.all_programs else programs.lone_request(args.prefill)
    start = time.process_time()
    programs.compile(calls, fall_back=False)
    seconds, whole = time.process_time() - start, hlo_counts.of_calls(programs, calls)
    counts = {call: hlo_counts.of_calls(programs, [call]) for call in set(calls)}
    if args.dump:
        _dump(programs, calls, args.dump.expanduser())
    if args.json:
        each = [call._asdict() | counts[call].figures() for call in calls]
        print(
            json.dumps(
                {"format_version": 1, "calls": each, **whole.figures(), "compile_cpu_seconds": seconds}
            )
        )
        return
    for call, repeats in itertools.groupby(calls):
        kinds = ", ".join(f"{n} {kind}" for kind, n in counts[call].launches.most_common())
        print(f"{len(list(repeats))} x {call.name} of width {call.width}: {counts[call]}\n    {kinds}")
        for copy in counts[call].copies:
            print(f"    COPY {copy}")
    print(
        f"{'In all' if args.all_programs else 'The round'}: {whole}\nCompiled in {seconds:.0f} s of CPU time."
    )


if __name__ == "__main__":
    try:
        main()
    except SpecjaxError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
