"""The drafting methods, and the choice of a method for a checkpoint or a `speculative_config`.

A new method is one file that ends in a `Method`, and one line in `METHODS`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from specjax.checkpoint import Checkpoint
from specjax.config import SpeculativeConfig
from specjax.drafters import assistant, dflash, dflash2, draft_model, dspark, eagle3, lookup, mtp
from specjax.drafters.base import (
    Candidates,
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
from specjax.drafters.formats.reading import architecture_of, declared_target, unsupported
from specjax.drafters.method import Method
from specjax.errors import InputError, suggest
from specjax.models import family_of

__all__ = [
    "Candidates",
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
    "choose_method",
    "find_method",
    "target_of",
]

log = logging.getLogger("specjax")

# If several methods recognise a checkpoint, the last one wins. So a method comes after any that it refines.
METHODS = [
    eagle3.METHOD,
    dflash.METHOD,
    dflash2.METHOD,
    dspark.METHOD,
    mtp.METHOD,
    assistant.METHOD,
    draft_model.METHOD,
    lookup.NGRAM,
    lookup.SUFFIX,
]
_ONLY_IN_VLLM = {"dfly", "eagle", "extract_hidden_states", "medusa"}
# The checkpoints of these methods could pass for EAGLE-3's or DFlash's, but need other math.
_LOOKALIKES = {"dflash2", "peagle", "dspine", "xpress", "domino", "lilicorr"}


def detect_method(checkpoint: Checkpoint) -> Method | None:
    """The method whose drafter the checkpoint holds, or None for an ordinary language model."""
    architecture = architecture_of(checkpoint.config)
    found = next((method for method in reversed(METHODS) if method.recognises(checkpoint)), None)
    if found is None and (declared := checkpoint.config.get("speculators_model_type")):
        raise unsupported(checkpoint.name, f"speculators_model_type {declared!r}")
    if any(name in architecture.lower() for name in _LOOKALIKES - {found and found.variant}):
        raise unsupported(checkpoint.name, f"the architecture {architecture}")
    return found


def named_method(config: SpeculativeConfig) -> Method | None:
    """The method that the settings name, or None if they leave the choice to the drafter's checkpoint."""
    if config.method is None:  # As in vLLM, a method without a checkpoint may be given as the "model".
        name = str(config.model).strip("[]")
        return next((method for method in METHODS if method.name == name and not method.uses_model), None)
    # vLLM also spells ngram as [ngram], and mtp with the name of a family before it.
    wanted = "mtp" if config.method.endswith("_mtp") else config.method.strip("[]")
    for method in METHODS:
        if wanted in (method.name, *method.aliases):
            return method
    name, names = config.method, dict.fromkeys(method.name for method in METHODS)
    if name in _ONLY_IN_VLLM:
        raise InputError(f"specjax does not support the method {name!r}. Choose from: {', '.join(names)}.")
    raise InputError(f"Unknown speculative method {name!r}. {suggest(name, names)}")


def choose_method(config: SpeculativeConfig, dummy: bool = False) -> Method:
    """The method for these settings, which have to agree with it and with the drafter's checkpoint."""
    if config.method is None and config.model is None:
        raise InputError('speculative_config needs a drafter: give a "model", or "method": "mtp" or "ngram".')
    named, found = named_method(config), None
    if config.model is not None and (named is None or named.uses_model):
        found = detect_method(files := Checkpoint.open(config.model, config.revision, dummy))
        if found is None and named in (None, draft_model.METHOD, mtp.METHOD):
            family_of(files)  # These methods take a whole model, whose weights may be a long download.
    if named and found and named.name not in (found.name, *found.also_runs_as):
        raise InputError(
            f'{config.model} is a drafter for {found.name}, not {named.name}. Leave "method" out.'
        )
    method = found or named or draft_model.METHOD
    for owner in METHODS:
        if owner.own_setting and getattr(config, owner.own_setting) and owner not in (named, method):
            raise InputError(f"{owner.own_setting} is for {owner.name}, not {method.name}. Remove it.")
    if config.learn_dir and method.recipe is None:
        trainable = ", ".join(each.variant for each in METHODS if each.recipe)
        raise InputError(
            f"This {method.name} drafter cannot learn from traffic. Remove learn_dir, or use a drafter of a "
            f"kind that `specjax train` makes: {trainable}.",
            "learn_dir",
        )
    return method


def find_method(config: SpeculativeConfig, dummy: bool = False) -> Callable[[Setup], DrafterSpec]:
    """The function that prepares the drafter for these settings. With automatic N it adds the lookup."""
    method = choose_method(config, dummy)
    for name in () if config.learn_dir else config.model_dump(exclude_defaults=True):
        if name.startswith("learn_"):
            log.warning("%s has no effect without learn_dir.", name)
    if config.draft_lm_head_quantization and method.recipe is None:
        log.warning(
            f"draft_lm_head_quantization has no effect on this {method.name} drafter, which never reads the "
            'target\'s head. "quantization" in speculative_config quantises a drafter with its own head.'
        )

    def with_lookup(setup: Setup) -> DrafterSpec:
        drafter_spec = method.prepare(setup)
        return drafter_spec._replace(lookup=drafter_spec.lookup or lookup.suffix_rule(config))

    return with_lookup if config.automatic and config.enable_lookup else method.prepare


def target_of(checkpoint: Checkpoint) -> str | None:
    """The target that a drafter's checkpoint names, or None if the checkpoint is itself a target."""
    if (method := detect_method(checkpoint)) is None:
        return None
    if target := declared_target(checkpoint.config):
        return target
    raise InputError(
        f"{checkpoint.name} is a drafter for {method.name} that does not name its target. Give the target as "
        f'the model, with speculative_config={{"model": "{checkpoint.name}"}}.'
    )
