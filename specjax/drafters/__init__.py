"""The drafting methods. A new one is a file and a line in `METHODS`."""

from __future__ import annotations

from collections.abc import Callable

from specjax.checkpoint import Checkpoint
from specjax.config import SpeculativeConfig
from specjax.drafters import assistant, draft_model, loading, lookup, mtp
from specjax.drafters.base import (
    CatchesUp,
    Context,
    Draft,
    Drafter,
    DrafterSpec,
    Lookup,
    Memory,
    Observed,
    Pick,
    Setup,
    Stepwise,
)
from specjax.drafters.formats.reading import declared_target, detect_method
from specjax.errors import InputError, suggest

__all__ = [
    "CatchesUp",
    "Context",
    "Draft",
    "Drafter",
    "DrafterSpec",
    "Lookup",
    "Memory",
    "Observed",
    "Pick",
    "Setup",
    "Stepwise",
    "find_method",
    "target_of",
]


def _either_mtp(setup: Setup) -> DrafterSpec:
    """vLLM has one name for a target's own layer and for Gemma's assistant."""
    kind = setup.open(setup.config.model).config.get("model_type") if setup.config.model else None
    return (assistant if kind == assistant.MODEL_TYPE else mtp).prepare(setup)


METHODS: dict[str, Callable[[Setup], DrafterSpec]] = {
    "mtp": _either_mtp,
    **dict.fromkeys(loading.CLASSES, loading.prepare),
    "draft_model": draft_model.prepare,
    "ngram": lookup.prepare_ngram,
    "ngram_gpu": lookup.prepare_ngram,
    "suffix": lookup.prepare_suffix,
}
_ONLY_IN_VLLM = {"eagle", "medusa"}
_ALIASES = dict.fromkeys(["deepseek_mtp", "gemma4_mtp", "qwen3_5_mtp", "qwen3_next_mtp"], "mtp")


def find_method(config: SpeculativeConfig, dummy: bool = False) -> Callable[[Setup], DrafterSpec]:
    method = _ALIASES.get(config.method or "", config.method)
    if method is None and config.model is None:
        raise InputError('speculative_config needs a drafter: give a "model", or "method": "mtp" or "ngram".')
    if method is None and config.model in ("ngram", "[ngram]", "suffix"):
        method = config.model.strip("[]")
    if method in (None, "draft_model") and config.model is not None:
        detected = detect_method(Checkpoint.open(config.model, config.revision, dummy))
        method = detected or "draft_model"  # `prepare` explains a method that is not the checkpoint's.
    if method in _ONLY_IN_VLLM:
        raise InputError(
            f"specjax does not support the method {method!r}. Choose from: {', '.join(METHODS)}."
        )
    if method not in METHODS:
        raise InputError(f"Unknown speculative method {method!r}. {suggest(str(method), METHODS)}")
    if config.dspark_draft_topk and method != "dspark":
        raise InputError(f"dspark_draft_topk is for dspark, not {method}. Remove it.")
    prepare = METHODS[method]

    def with_lookup(setup: Setup) -> DrafterSpec:
        drafter_spec = prepare(setup)
        return drafter_spec._replace(lookup=drafter_spec.lookup or lookup.suffix_rule(config))

    return with_lookup if config.automatic and config.enable_lookup else prepare


def target_of(checkpoint: Checkpoint) -> str | None:
    """If a drafter was given as the model, the target that it brings."""
    if (method := detect_method(checkpoint)) is None:
        return None
    if target := declared_target(checkpoint.config):
        return target
    raise InputError(
        f"{checkpoint.name} is a drafter for {method} that does not name its target. Give the target as the "
        f'model, with speculative_config={{"model": "{checkpoint.name}"}}.'
    )
