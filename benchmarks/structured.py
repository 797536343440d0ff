"""Structured output under speculation.

python benchmarks/structured.py exact    seeded replies validate, and equal those without a drafter
python benchmarks/structured.py speed    extraction with a schema and a drafter, against free plain decoding
"""

import argparse
import json
import random
import re
from dataclasses import replace
from datetime import date
from typing import Any

import jsonschema
from common import EXAMPLES, SMALL, load, machine, spread
from race import Entrant, race, warm

from specjax import SamplingParams, SpeculationStats
from specjax.bench.measure import Job, run_jobs
from specjax.engine import Engine, LoadedModel, encode_prompt

Schema = dict[str, Any]

LEAVES: list[Schema] = [
    {"type": "string", "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "minimum": 0, "maximum": 95, "multipleOf": 5},
    {"type": "boolean"},
    {"enum": ["red", "green", "größer", 3.5, None]},
    {"const": "v1"},
]
FIELDS = ["name", "colour", "size", "code", "when", "note", "städte", "items"]
GOODS = [
    "desk lamp",
    "garden hose",
    "wool blanket",
    "cast iron pan",
    "bicycle pump",
    "oak bookshelf",
    "rain jacket",
]
CITIES = ["Lisbon", "Nairobi", "Osaka", "Calgary", "Hamburg", "Buenos Aires", "Adelaide"]
STATES = ["shipped", "delayed", "delivered"]
FORMATS = jsonschema.FormatChecker()


@FORMATS.checks("date", raises=ValueError)
def is_date(value: object) -> bool:
    """RFC 3339 has a year 0000, a leap year. Python has not."""
    return not isinstance(value, str) or bool(date.fromisoformat(re.sub("^0000", "2000", value)))


def record(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


ORDER = record(
    order_number={"type": "integer"},
    product={"type": "string", "maxLength": 40},
    quantity={"type": "integer"},
    destination_city={"type": "string", "maxLength": 40},
    order_date={"type": "string", "format": "date"},
    status={"enum": STATES},
)


def random_schema(rng: random.Random, num_drafts: int = 2) -> Schema:
    """Each bounds its replies, so that none is cut off by max_tokens."""
    kind = (
        rng.choice(["leaf", "leaf", "array", "choice", "object"] if num_drafts < 2 else ["object"])
        if num_drafts
        else "leaf"
    )
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, num_drafts - 1), "minItems": 1, "maxItems": 3}
    if kind == "choice":
        return {"anyOf": [random_schema(rng, num_drafts - 1) for _ in range(2)]}
    if kind == "object":
        schema = record(
            **{name: random_schema(rng, num_drafts - 1) for name in rng.sample(FIELDS, rng.randint(1, 3))}
        )
        return schema | {"required": schema["required"][: rng.randint(1, 3)]}
    return rng.choice(LEAVES)


def job(loaded: LoadedModel, text: str, **sampling: Any) -> Job:
    return encode_prompt(loaded.tokenizer, text, as_chat=True).token_ids, SamplingParams(**sampling)


def drafted(args: argparse.Namespace, drafter: str) -> LoadedModel:
    return load(args.model, quantization="int8", speculative_config={"model": drafter}, max_model_len=1024)


def exact(args: argparse.Namespace) -> None:
    rng, loaded = random.Random(0), load(args.model, quantization="int8", max_model_len=1024)
    schemas = [random_schema(rng) for _ in range(args.count)]
    prompts = [f"Describe a {rng.choice(GOODS)} in JSON." for _ in schemas]
    jobs = [
        job(
            loaded, prompt, structured_outputs={"json": schema}, seed=i, temperature=i % 3 / 2, max_tokens=400
        )
        for i, (prompt, schema) in enumerate(zip(prompts, schemas, strict=True))
    ]

    def answer(loaded: LoadedModel) -> list[Any]:
        loaded = replace(loaded, config=loaded.config.model_copy(update={"enable_prefix_caching": True}))
        return run_jobs(Engine(loaded), jobs, args.streams).traces

    plain = answer(loaded)
    assert loaded.tokenizer
    for trace, schema in zip(plain, schemas, strict=True):
        reply = json.loads(loaded.tokenizer.decode(trace.token_ids, skip_special_tokens=True))
        jsonschema.validate(reply, schema, format_checker=FORMATS)
    tokens = sum(len(trace.token_ids) for trace in plain)
    print(
        f"{len(plain)} replies validate: {len(set(map(json.dumps, schemas)))} schemas, {tokens} tokens.",
        flush=True,
    )
    for drafter in args.drafters:
        traces = answer(drafted(args, drafter))
        same = sum(a.token_ids == b.token_ids for a, b in zip(plain, traces, strict=True))
        stats = SpeculationStats.total(trace.stats for trace in traces)
        print(
            f"{drafter}: {same} equal; {stats.num_accepted_tokens} of {stats.num_draft_tokens} drafts stood",
            flush=True,
        )


def speed(args: argparse.Namespace) -> None:
    """The free replies are cut to the length of the constrained ones, so that prefill weighs the same."""
    rng, loaded = random.Random(0), drafted(args, args.drafters[0])
    plain, fast = warm(loaded.without_drafter()), warm(loaded)
    strict = warm(plain.loaded, plain)
    ratios = []
    for _ in range(args.repeats):
        texts = [
            f"Extract this order as JSON, with the keys {', '.join(ORDER['properties'])}.\n\n"
            f"Order {rng.randint(1000, 9999)}, for {rng.randint(2, 40)} units of our {rng.choice(GOODS)}, "
            f"was placed on 2025-{rng.randint(10, 12)}-{rng.randint(10, 28)}. "
            f"It goes to {rng.choice(CITIES)}, and is now {rng.choice(STATES)}."
            for _ in range(3)
        ]
        bound = [
            job(loaded, text, structured_outputs={"json": ORDER}, temperature=0, max_tokens=200)
            for text in texts
        ]
        lengths = [len(trace.token_ids) for trace in run_jobs(strict, bound, 3).traces]
        free = [
            job(loaded, text, temperature=0, max_tokens=n, ignore_eos=True)
            for text, n in zip(texts, lengths, strict=True)
        ]
        field = {"free": Entrant(plain, phases=[(free, 1)]), "strict": Entrant(strict), "fast": Entrant(fast)}
        lanes = race(field, [(bound, 1)])
        assert lanes["fast"].texts == lanes["strict"].texts
        ratios.append(
            [lanes[name].tokens_per_second / lanes["free"].tokens_per_second for name in ("strict", "fast")]
        )
    without, with_drafts = zip(*ratios, strict=True)
    print(f"{args.model} with {args.drafters[0]}; {machine(loaded)}")
    print(f"Against free plain decoding: the schema {spread(without)}, with drafts {spread(with_drafts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["exact", "speed"])
    parser.add_argument("--model", default=SMALL)
    examples = [f"{EXAMPLES}-{name}" for name in ("eagle3", "dflash", "dspark")]
    parser.add_argument(
        "--drafters", nargs="+", default=[*examples, SMALL, "ngram", "suffix"], help="speed takes the first"
    )
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--streams", type=int, default=2, help="with many, automatic N would hardly draft")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    (exact if args.suite == "exact" else speed)(args)


if __name__ == "__main__":
    main()
