"""Building the engines that `specjax tune` compares, which all share one copy of the target."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from specjax.config import EngineConfig, SpeculativeConfig
from specjax.drafters import METHODS
from specjax.engine import Engine, model_spec, resolve_target
from specjax.engine.startup.loading import ModelSpec
from specjax.errors import CheckpointError, InputError

_USUAL_VALUES = (1, 2, 3, 5, 8, 16, 32)  # The fixed values of N that are tried by default.
# The settings that decide N, which the tuner varies itself.
_SWEPT = {"num_speculative_tokens", "num_speculative_tokens_per_batch_size", "enable_adaptive_verification"}


@dataclass(frozen=True)
class Method:
    """One drafter to try, with the name under which the report shows it."""

    name: str
    speculative_config: dict[str, Any]  # Without the keys that decide N.
    depths: list[int]  # The fixed values of N, rising.


class Candidate(NamedTuple):
    """The two engines of one drafter: one with automatic N and one with a fixed N."""

    method: Method
    automatic: Engine
    fixed: Engine  # It is built for the largest N. A cap on each request gives the smaller values.


class Candidates(NamedTuple):
    plain: Engine
    drafted: list[Candidate]

    @property
    def engines(self) -> list[Engine]:
        return [self.plain, *(engine for _, *pair in self.drafted for engine in pair)]


def load_candidates(configs: Sequence[EngineConfig], fixed_values: Sequence[int] | None) -> Candidates:
    """Load a plain engine, and two engines for each drafter.

    The configs differ only in their drafters. All of them are checked before any weight is read.
    """
    configs = [resolve_target(config) for config in configs]
    base = configs[0].model_copy(update={"speculative_config": None})
    plain = model_spec(base)
    given = [config.speculative_config for config in configs if config.speculative_config]
    given = given or _without_checkpoint(base)
    planned = [_plan(base, one, name, fixed_values) for one, name in zip(given, _names(given), strict=True)]

    engines: list[Engine] = []
    specs = [plain, *(one for _, *pair in planned for one in pair)]
    for one in specs:  # Each engine takes its share of the memory that the earlier engines have left.
        target = engines[0].loaded.models.target if engines else None
        engines.append(Engine(one.load(len(specs) - len(engines), target)[0]))
    methods = [method for method, *_ in planned]
    return Candidates(engines[0], list(map(Candidate, methods, engines[1::2], engines[2::2])))


def _model_spec(base: EngineConfig, **speculative: Any) -> ModelSpec:
    return model_spec(base.model_copy(update={"speculative_config": SpeculativeConfig.of(**speculative)}))


def _without_checkpoint(base: EngineConfig) -> list[SpeculativeConfig]:
    """The methods that can draft for this target with nothing but their name."""
    roomy = base.model_copy(update={"max_num_batched_tokens": None})
    found = []
    for name in dict.fromkeys(method.name for method in METHODS):
        with suppress(InputError, CheckpointError):
            _model_spec(roomy, method=name)
            found.append(SpeculativeConfig(method=name))
    return found


def _plan(
    base: EngineConfig, speculative: SpeculativeConfig, name: str, fixed_values: Sequence[int] | None
) -> tuple[Method, ModelSpec, ModelSpec]:
    """Choose the values of N for one drafter, and check its automatic and its fixed engine."""
    if speculative.rejection_sample_method == "synthetic":
        raise InputError("Synthetic acceptance says nothing about these prompts. Remove it, or use bench.")
    keys = _keys(speculative)
    automatic = _model_spec(base, **keys)
    values = {*(fixed_values or _worth_trying(automatic))}
    values |= {speculative.num_speculative_tokens or max(values)}
    fixed = _model_spec(base, **keys, num_speculative_tokens=max(values))
    streams = base.max_num_seqs or 1
    if min(automatic.layout.num_slots, fixed.layout.num_slots) < streams:
        rows = 1 + max(automatic.layout.default_drafts or 0, *values)
        raise InputError(
            f"max_num_batched_tokens={base.max_num_batched_tokens} cannot verify the drafts of {name} for "
            f"{streams} requests. Raise it to {streams * rows}, or lower --concurrency."
        )
    return Method(name, keys, sorted(values)), automatic, fixed


def _worth_trying(automatic: ModelSpec) -> list[int]:
    """The default values of N to try.

    They go up to a block drafter's block, to twice the default N of a drafter that works step by step, or to
    the most drafts that a lookup can make.
    """
    layout, block = automatic.layout, automatic.drafter_spec and automatic.drafter_spec.block_drafts
    most = (
        min(layout.max_drafts, 2 * (layout.default_drafts or layout.max_drafts))
        if block is None
        else block or layout.max_drafts
    )
    return [*(num_drafts for num_drafts in _USUAL_VALUES if num_drafts < most), most]


def _keys(speculative: SpeculativeConfig) -> dict[str, Any]:
    """The settings that the user gave for a drafter, without those that decide N."""
    unwanted = _SWEPT if speculative.revision else {"revision", *_SWEPT}
    return speculative.model_dump(mode="json", exclude_unset=True, exclude=unwanted)


def _names(given: Sequence[SpeculativeConfig]) -> list[str]:
    """Name each drafter by its folder or method, and by the settings that set it apart from its namesakes."""
    heads = [PurePath(one.model or "").name or one.model or one.method for one in given]
    names = []
    for head, keys in zip(heads, map(_keys, given), strict=True):
        alike = [_keys(other) for other, its in zip(given, heads, strict=True) if its == head]
        if alike.count(keys) > 1:
            raise InputError(f"{head} is given twice. Keep one, and list the values of N in --spec-tokens.")
        own = [f"{k}={v}" for k, v in keys.items() if any((k, v) not in other.items() for other in alike)]
        names.append(f"{head} ({', '.join(own)})" if own else str(head))
    return names
