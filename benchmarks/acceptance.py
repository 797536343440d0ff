"""Mean accepted length by drafter, N, data set and temperature, on whole data sets.

No drafter can change the text, so the target answers each prompt once, keeping its hidden states. Each
drafter then runs in the real engine against a replay of that, at a tenth of the cost. At N = 2, the last
prompts also run against the real target, as a check.

Usage: python benchmarks/acceptance.py DATASET...
"""

import argparse
import itertools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from common import EXAMPLES, SMALL, encode_sets, load, loops, machine
from flax import nnx
from jax import Array

from specjax import SamplingParams, SpeculationStats
from specjax.bench.measure import Job, run_jobs
from specjax.engine import Engine, LoadedModel
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Slot
from specjax.models import Hidden
from specjax.training.recorder import Answer, record


class Replay(nnx.Module):
    """Stands in for the target. Rows after a wrong draft get the wrong states, but those are never kept."""

    def __init__(self, loaded: LoadedModel, taps: list[int], answers: list[Answer]) -> None:
        self.taps, self.vocab = tuple(taps), loaded.layout.vocab_size
        self.tables = nnx.data(loaded.models.target.tables)
        self.tokens = jnp.asarray(np.concatenate([answer.tokens for answer in answers]))
        self.features = jnp.asarray(np.concatenate([answer.features for answer in answers]))
        self.first_row = np.zeros(loaded.layout.num_slots, np.int32)  # NumPy, so each call sends it anew.

    def __call__(self, tokens: Array, step: Any, taps: tuple[int, ...] = ()) -> Hidden:
        rows = self.first_row[step.rows.slots] + step.positions
        states = jnp.split(self.features[rows].astype(jnp.float32), len(self.taps), axis=1)
        return Hidden(self.tokens[rows + 1], tuple(states[self.taps.index(tap)] for tap in taps))

    def logits(self, final: Array, live: Array) -> Array:
        return jnp.where(jnp.arange(self.vocab) == final[:, None], 0.0, -jnp.inf)


def replay(
    loaded: LoadedModel, taps: list[int], jobs: list[Job], answers: list[Answer]
) -> list[SpeculationStats]:
    """Each job's seed is its index."""
    target: Any = Replay(loaded, taps, answers)
    starts = np.cumsum([0, *(len(answer.tokens) for answer in answers)])

    class RecordingRunner(Runner):
        def admit(self, slot: Slot, request: Any) -> None:
            target.first_row[slot.index] = starts[slot.sample.request.params.seed]
            super().admit(slot, request)

    engine = Engine(replace(loaded, models=loaded.models._replace(target=target)))
    engine.runner = RecordingRunner(loaded.layout, engine.loaded.models)
    traces = run_jobs(engine, jobs, loaded.layout.num_slots).traces
    for (prompt, _), trace, answer in zip(jobs, traces, answers, strict=True):
        assert trace.token_ids == answer.tokens[len(prompt) :].tolist()
    return [trace.stats for trace in traces]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument(
        "--drafters",
        nargs="+",
        metavar="DRAFTER:N,N",
        default=[
            f"{EXAMPLES}-eagle3:2,3,5",
            f"{EXAMPLES}-dflash:2,3",
            f"{EXAMPLES}-dspark:2,4",
            "ngram:3",
        ],
    )
    parser.add_argument("--head", help="draft_lm_head_quantization")
    parser.add_argument("--prompts", type=int, help="how many to take from each set; all by default")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 0.7])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--checked", type=int, default=4, help="prompts that also run on the real target")
    args = parser.parse_args()

    field: dict[str, LoadedModel] = {}
    for name, _, depths in (entry.rpartition(":") for entry in args.drafters):
        config = {"model": name, "num_speculative_tokens": max(map(int, depths.split(",")))}
        loaded = load(
            args.model,
            quantization="int8",
            max_model_len=1024,
            max_num_seqs=8,
            speculative_config=config | {"draft_lm_head_quantization": args.head},
        )
        for num_drafts in map(int, depths.split(",")):
            field[f"{name.rpartition('-')[2]} | {num_drafts}"] = replace(
                loaded, layout=replace(loaded.layout, max_drafts=num_drafts)
            )
    taps = sorted({0, *(tap for p in field.values() if p.models.drafter for tap in p.models.drafter.taps)})
    sets = encode_sets(loaded, args.datasets, args.prompts)
    names = [name for name, prompts in sets.items() for _ in prompts]
    plain = loaded.config.model_copy(
        update={"speculative_config": None, "max_num_seqs": 48, "enable_prefix_caching": True}
    )
    print(f"{args.model}; {machine(loaded)}")

    prompts = list(itertools.chain(*sets.values()))
    jobs: list[Job] = [
        (prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=args.max_tokens))
        for seed, (temperature, prompt) in enumerate(itertools.product(args.temperatures, prompts))
    ]
    answers = list(record(plain, taps, jobs))
    replies = [answer.tokens[len(job[0]) :].tolist() for job, answer in zip(jobs, answers, strict=True)]
    counted: dict[float, dict[str, list[int]]] = {t: {name: [] for name in sets} for t in args.temperatures}
    for index, (temperature, name) in enumerate(itertools.product(args.temperatures, names)):
        counted[temperature][name] += [] if loops(replies[index]) else [index]
    for temperature, groups in counted.items():
        left_out = ", ".join(f"{name} {len(sets[name]) - len(groups[name])}" for name in sets)
        print(f"Left out for looping, of {len(prompts)} replies at temperature {temperature}: {left_out}.")

    print(f"\n| Drafter | N | Temperature | {' | '.join(sets)} | All | By position | Tokens a round |")
    print("|---" * (len(sets) + 6) + "|", flush=True)
    checks = []
    for label, loaded in field.items():
        stats = replay(loaded, taps, jobs, answers)
        for temperature, groups in counted.items():
            everything = list(itertools.chain(*groups.values()))
            totals = [
                SpeculationStats.total(stats[i] for i in group) for group in [*groups.values(), everything]
            ]
            lengths = " | ".join(f"{total.mean_accepted_length:.2f}" for total in totals)
            rates = " ".join(f"{rate:.2f}" for rate in totals[-1].per_position_acceptance_rate)
            # Unlike the accepted length, this counts the rounds in which a lookup found nothing.
            tokens = sum(len(replies[i]) - 1 for i in everything)
            gain = tokens / (tokens - totals[-1].num_accepted_tokens)
            print(f"| {label} | {temperature} | {lengths} | {rates} | {gain:.2f} |", flush=True)
        if label.endswith(" 2") and args.checked:
            real = [trace.stats for trace in run_jobs(Engine(loaded), jobs[-args.checked :]).traces]
            ours, theirs = (
                SpeculationStats.total(s).mean_accepted_length for s in (stats[-args.checked :], real)
            )
            checks.append(f"{label}: replayed {ours:.3f}, real {theirs:.3f}")
    print("", *checks, sep="\n")


if __name__ == "__main__":
    main()
