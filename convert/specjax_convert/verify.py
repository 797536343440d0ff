"""`convert --verify`: running the source and then the result on the same sample prompts, on one device."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.bench.drafts import with_default_drafts
from specjax.bench.forward import forward
from specjax.bench.measure import Job, run_jobs
from specjax.config import EngineConfig, SamplingParams
from specjax.engine import Engine, LoadedModel, encode_prompt, load_model
from specjax.outputs import SpeculationStats
from specjax_convert.settings import ConvertConfig

PROMPTS = [
    "Explain why the seasons change.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 150 km in 2.5 hours. How far does it go in 4 hours?",
    "Traduis en anglais : le chat dort sur la table.",
]
_TOKENS = 48


def _load(model: Any, **settings: Any) -> LoadedModel:
    gc.collect()  # The device may not have room for two models.
    sizes = {"max_num_seqs": len(PROMPTS), "max_num_batched_tokens": 256, "num_gpu_blocks_override": 64}
    return load_model(EngineConfig.of(model=model, **sizes, **settings))


def _jobs(loaded: LoadedModel) -> list[Job]:
    """Greedy requests for the sample prompts, or for random ids if the model has no tokenizer."""
    rng = np.random.default_rng(0)
    prompts: Sequence[Any] = rng.integers(loaded.layout.vocab_size, size=(len(PROMPTS), 16)).tolist()
    if loaded.tokenizer:
        prompts = [encode_prompt(loaded.tokenizer, prompt, as_chat=True).token_ids for prompt in PROMPTS]
    greedy = SamplingParams(temperature=0, max_tokens=_TOKENS)
    return [(list(prompt)[-(loaded.layout.max_len // 2) :], greedy) for prompt in prompts]


def compare_targets(settings: ConvertConfig) -> dict[str, float]:
    """Compare the two models' distributions at every position of the source's greedy answers."""
    loaded = _load(settings.source, revision=settings.revision)
    jobs = _jobs(loaded)
    answers = [trace.token_ids for trace in run_jobs(Engine(loaded), jobs, len(jobs)).traces]

    def log_probs(loaded: LoadedModel) -> np.ndarray:
        texts = zip(jobs, answers, strict=True)
        rows = [forward(loaded, [*prompt, *answer[:-1]])[0][-len(answer) :] for (prompt, _), answer in texts]
        logits = np.concatenate(rows).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    source = log_probs(loaded)
    del loaded
    result = log_probs(_load(settings.out))
    return {
        "positions": len(source),
        "top1_agreement": float(np.mean(source.argmax(axis=1) == result.argmax(axis=1))),
        "kl": float(np.mean((np.exp(source) * (source - result)).sum(axis=1))),
    }


def compare_drafters(settings: ConvertConfig, target: str) -> dict[str, float]:
    """Measure the mean accepted length of the source and of the result, each at its default N."""

    def accepted(**drafter: Any) -> float:
        loaded = _load(target, speculative_config=with_default_drafts(target, **drafter))
        traces = run_jobs(Engine(loaded), _jobs(loaded), len(PROMPTS)).traces
        return SpeculationStats.total(trace.stats for trace in traces).mean_accepted_length

    return {
        "source_accepted_length": accepted(model=settings.source, revision=settings.revision),
        "accepted_length": accepted(model=settings.out),
    }
