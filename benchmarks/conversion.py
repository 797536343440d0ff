"""The memory that a conversion takes, and the time to a first token with and without converting first."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.numpy
from common import LARGE

from specjax.checkpoint import Checkpoint


def run(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak memory in GB."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "specjax", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"specjax {arguments} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1e6


def with_layers(source: Checkpoint, folder: Path, count: int) -> Path:
    """Its first layer, `count` times over. Each is a shard."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(source.config | {"num_hidden_layers": count}))
    layer = {name: info.read() for name, info in source.tensors.items() if ".layers.0." in name}
    shards = [{name: info.read() for name, info in source.tensors.items() if ".layers." not in name}]
    shards += [{name.replace(".0.", f".{index}."): x for name, x in layer.items()} for index in range(count)]
    for number, shard in enumerate(shards):
        safetensors.numpy.save_file(shard, folder / f"{number}.safetensors")
    places = {name: f"{number}.safetensors" for number, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--layers", type=int, nargs="*", default=[5, 50])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "int8"
        print(
            "Converting to int8: {:.0f} s, {:.2f} GB".format(*run("convert", args.model, out, "-q", "int8")),
            flush=True,
        )
        first = "Hello", "--max-tokens", 1
        turns = [
            (run("generate", args.model, *first, "-q", "int8")[0], run("generate", out, *first)[0])
            for _ in range(1 + args.repeats)
        ][1:]
        plain, converted = map(statistics.median, zip(*turns, strict=True))
        ratios = ", ".join(f"{b / a:.2f}" for a, b in turns)
        print(
            f"First token: {plain:.1f} s quantising at load, {converted:.1f} s converted; ratios {ratios}",
            flush=True,
        )
    for count in args.layers:
        with tempfile.TemporaryDirectory() as scratch:
            source = with_layers(Checkpoint.open(args.model), Path(scratch) / "source", count)
            print(
                "{} layers: {:.0f} s, {:.2f} GB".format(
                    count, *run("convert", source, Path(scratch) / "out", "-q", "int8")
                )
            )


if __name__ == "__main__":
    main()
