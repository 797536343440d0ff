"""What the benchmark scripts share."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.bench.datasets import load_prompts
from specjax.config import EngineConfig
from specjax.engine import LoadedModel, encode_prompt, load_model
from specjax_kernels.platforms import describe_devices

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
EXAMPLES = Path(__file__).parent.parent / "examples" / "drafters" / "smollm2-135m"  # Then -METHOD.


def load(model: str, **settings: Any) -> LoadedModel:
    return load_model(EngineConfig(model=model, enable_prefix_caching=False, **settings))


def machine(loaded: LoadedModel) -> str:
    return f"{describe_devices()[0]}; {loaded.layout.ops.description}"


def encode_sets(
    loaded: LoadedModel, datasets: Sequence[str], count: int | None
) -> dict[str, list[list[int]]]:
    """The first `count` prompts of each data set, through the chat template."""
    return {
        Path(dataset).stem: [
            list(encode_prompt(loaded.tokenizer, prompt, as_chat=True).token_ids)
            for prompt in load_prompts(dataset)[:count]
        ]
        for dataset in datasets
    }


def loops(reply: list[int]) -> bool:
    """Whether most of a reply's 8-grams are repeats, or its last 32 tokens are. Those flatter a drafter."""
    short, long = ([tuple(reply[i : i + n]) for i in range(len(reply) - n + 1)] for n in (8, 32))
    return len(set(short)) < len(short) / 2 or (bool(long) and long[-1] in long[:-1])


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"
