"""Automatic N against plain decoding and against each fixed N.

    python benchmarks/automatic.py worst DATASET...    an untrained drafter, random prompts, temperature 1.5
    python benchmarks/automatic.py sets DATASET...     each data set alone, at one stream
    python benchmarks/automatic.py mixed DATASET...    all of them, under a load that rises and falls

Each repeat has prompts of its own. What automatic N has learned carries over, as it would in a server.
"""

import argparse
import functools
import itertools
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.monitoring
import numpy as np
import safetensors.flax
from common import EXAMPLES, SMALL, encode_sets, load, machine, spread
from race import Entrant, Phase, race, warm

from specjax import SamplingParams
from specjax.bench.measure import Job
from specjax.checkpoint import Checkpoint
from specjax.engine import LoadedModel


def untrained(drafter: str, folder: Path) -> str:
    """A copy whose matrices have their entries shuffled."""
    source, rng = Checkpoint.open(drafter).folder, np.random.default_rng(0)
    shutil.copy(source / "config.json", folder)
    tensors = {
        name: np.asarray(x) for name, x in safetensors.flax.load_file(source / "model.safetensors").items()
    }
    shuffled = {name: rng.permuted(x) if x.ndim == 2 else x for name, x in tensors.items()}
    safetensors.flax.save_file(shuffled, folder / "model.safetensors")  # type: ignore[arg-type]
    return str(folder)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.seeds, self.results = args, itertools.count(), {}  # type: ignore[var-annotated]
        self.compilations = 0
        jax.monitoring.register_event_duration_secs_listener(self._count)

    def _count(self, event: str, duration_secs: float, **details: Any) -> None:
        self.compilations += event.endswith("backend_compile_duration")

    def load(self, drafter: str, **config: Any) -> LoadedModel:
        sizes = {"max_num_seqs": max(self.args.streams), "max_model_len": 1024}
        return load(
            self.args.model, quantization="int8", speculative_config={"model": drafter, **config}, **sizes
        )

    def entrants(self, drafter: str, fixed: list[int], without_lookup: bool = False) -> dict[str, Entrant]:
        loaded = self.load(drafter)
        field = {"plain": Entrant(warm(loaded.without_drafter())), "automatic": Entrant(warm(loaded))}
        if without_lookup:
            field["automatic, no lookup"] = Entrant(warm(self.load(drafter, enable_lookup=False)))
        if fixed:
            first = warm(self.load(drafter, num_speculative_tokens=max(fixed)))
            field |= {
                f"N = {num_drafts}": Entrant(warm(first.loaded, first), num_drafts) for num_drafts in fixed
            }
        programs = field["automatic"].engine.runner.programs
        print(f"\n{self.args.model} with {Path(drafter).name}; {machine(loaded)}")
        print(
            f"{self.compilations} executables so far; automatic N has {programs.num_compiled} for rounds.\n"
        )
        columns = ["Against plain", "Plain, tokens/s", *list(field)[1:], "Against the best N", "Same text"]
        print(f"| {' | '.join(columns)} |")
        print("|---" * (len(field) + 3) + "|")
        return field

    def jobs(self, prompts: Iterator[list[int]], count: int, **sampling: Any) -> list[Job]:
        sampling = {"temperature": 0, "max_tokens": self.args.max_tokens} | sampling
        return [(next(prompts), SamplingParams(seed=next(self.seeds), **sampling)) for _ in range(count)]

    def row(self, title: str, field: dict[str, Entrant], workload: Callable[[], list[Phase]]) -> None:
        """Medians and ranges over the repeats. The best N is the one with the best median."""
        before, races = self.compilations, [race(field, workload()) for _ in range(self.args.repeats)]
        assert self.compilations == before, "Something compiled after the warm-up."

        def ratios(name: str, base: str) -> list[float]:
            return [lanes[name].tokens_per_second / lanes[base].tokens_per_second for lanes in races]

        self.results[title] = gains = {name: ratios(name, "plain") for name in list(field)[1:]}
        fixed = [name for name in gains if name.startswith("N")]
        best = max(fixed, key=lambda name: statistics.median(gains[name]), default=None)
        same = all(lane.texts == lanes["plain"].texts for lanes in races for lane in lanes.values())
        plain = statistics.median(lanes["plain"].tokens_per_second for lanes in races)
        cells = [
            *map(spread, gains.values()),
            spread(ratios("automatic", best)) if best else "",
            "yes" if same else "NO",
        ]
        print(f"| {title} | {plain:.0f} | {' | '.join(cells)} |", flush=True)

    def prompts(self, field: dict[str, Entrant]) -> dict[str, Iterator[list[int]]]:
        sets = encode_sets(field["plain"].engine.loaded, self.args.datasets, None)
        every = [prompt for group in zip(*sets.values(), strict=False) for prompt in group]
        return {name: itertools.cycle(prompts) for name, prompts in (sets | {"all": every}).items()}

    def worst(self) -> None:
        rng = np.random.default_rng(0)
        noise = (rng.integers(100, 40000, 64).tolist() for _ in itertools.count())
        with tempfile.TemporaryDirectory(suffix="-untrained") as folder:
            field = self.entrants(untrained(self.args.drafter, Path(folder)), self.args.fixed)
        text = self.prompts(field)["all"]
        self.at_each_load("Untrained drafter", field, text)
        field = self.entrants(self.args.drafter, self.args.fixed)
        self.at_each_load("Random prompts", field, noise, temperature=1, ignore_eos=True)
        self.at_each_load("Temperature 1.5", field, text, temperature=1.5)

    def at_each_load(
        self, title: str, field: dict[str, Entrant], prompts: Iterator[list[int]], **sampling: Any
    ) -> None:
        for streams in self.args.streams:
            workload = functools.partial(self.steady, prompts, streams, **sampling)
            self.row(f"{title}, {streams} at once", field, workload)

    def steady(self, prompts: Iterator[list[int]], streams: int, **sampling: Any) -> list[Phase]:
        return [(self.jobs(prompts, max(streams, self.args.prompts), **sampling), streams)]

    def sets(self) -> None:
        field = self.entrants(self.args.drafter, self.args.fixed, without_lookup=True)
        for name, prompts in list(self.prompts(field).items())[:-1]:
            self.row(name, field, functools.partial(self.steady, prompts, 1))

    def mixed(self) -> None:
        field = self.entrants(self.args.drafter, self.args.fixed)
        prompts, loads = self.prompts(field)["all"], [*self.args.streams, *self.args.streams[-2::-1]]

        def workload() -> list[Phase]:
            return [
                (self.jobs(prompts, max(streams, self.args.prompts), temperature=0.7 * (index % 2)), streams)
                for index, streams in enumerate(loads)
            ]

        self.row(f"{', '.join(map(str, loads))} at once", field, workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["worst", "sets", "mixed"])
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--drafter", default=f"{EXAMPLES}-eagle3")
    parser.add_argument("--fixed", type=int, nargs="*", default=[1, 2, 3, 5])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--prompts", type=int, default=2, help="in each repeat, at least")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--json", type=Path, help="where to write the ratios, for plot.py")
    args = parser.parse_args()
    bench = Bench(args)
    getattr(bench, args.suite)()
    if args.json:
        args.json.write_text(json.dumps(bench.results))


if __name__ == "__main__":
    main()
