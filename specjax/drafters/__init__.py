"""The drafting methods. A new one is a file and a line in `METHODS`."""

from __future__ import annotations

from collections.abc import Callable

from specjax.config import SpeculativeConfig
from specjax.drafters import draft_model, ngram
from specjax.drafters.base import Blueprint, Context, Draft, Drafter, Memory, Observed, Pick, Setup
from specjax.errors import InputError, suggest

__all__ = ["Blueprint", "Context", "Draft", "Drafter", "Memory", "Observed", "Pick", "Setup", "find_method"]

METHODS: dict[str, Callable[[Setup], Blueprint]] = {
    "draft_model": draft_model.prepare,
    "ngram": ngram.prepare,
    "ngram_gpu": ngram.prepare,
}
_ONLY_IN_VLLM = {"dflash", "dspark", "eagle", "eagle3", "medusa", "mtp", "suffix"}


def find_method(config: SpeculativeConfig) -> Callable[[Setup], Blueprint]:
    method = config.method
    if method is None and config.model is None:
        raise InputError('speculative_config needs a drafter: give a "model", or "method": "ngram".')
    if method is None:
        method = "ngram" if config.model in ("ngram", "[ngram]") else "draft_model"
    if method in _ONLY_IN_VLLM:
        raise InputError(
            f"specjax does not support the method {method!r}. Choose from: {', '.join(METHODS)}."
        )
    if method not in METHODS:
        raise InputError(f"Unknown speculative method {method!r}. {suggest(method, METHODS)}")
    return METHODS[method]
