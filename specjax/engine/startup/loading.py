"""Loading a target and its drafter.

Whatever can fail is checked from the configs before any weight is read.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specjax.checkpoint import Checkpoint, Precision, Tokenizer, abstract_weights, load_weights, weight_bytes
from specjax.config import EngineConfig, SamplingParams, SpeculativeConfig
from specjax.decoding.round import Models
from specjax.decoding.state import Layout
from specjax.drafters import DrafterSpec, Setup, find_method, target_of
from specjax.engine.programs import Programs
from specjax.engine.startup import memory
from specjax.engine.startup.defaults import load_tokenizer, open_tokenizer_files, sampling_defaults
from specjax.engine.startup.devices import after_trial, explain_out_of_memory, place_replicas, start_backend
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import pages_for
from specjax.models import Target, family_of
from specjax_kernels import Backend, Placement, Split, simulate_card

log = logging.getLogger("specjax")

_SMALLER_WEIGHTS = 'Try quantization="int8" or "mxfp4", or a higher tensor_parallel_size'


@dataclass(frozen=True)
class LoadedModel:
    """The weights, sizes and tokenizer from which an engine is made. Several engines may share them."""

    config: EngineConfig
    files: Checkpoint  # The target's checkpoint.
    layout: Layout
    models: Models
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    tokenizer_files: Checkpoint

    def sampling_params(self, given: Mapping[str, Any]) -> SamplingParams:
        """Fill in `given` from the model's defaults.

        If neither limits the output, it may fill the context.
        """
        return SamplingParams(**{"max_tokens": None, **self.sampling_defaults, **given})

    def without_drafter(self) -> LoadedModel:
        """Return the same target for plain decoding, without a second copy of its weights."""
        old, caches = self.layout, self.layout.caches[:1]
        sizes = old.num_pages, old.num_slots, old.max_tokens, old.vocab_size
        snapshots = old.num_snapshots * (caches[0].recurrence is not None)
        layout = Layout(old.ops, old.placement, caches, *sizes, num_snapshots=snapshots)
        return replace(self, layout=layout, models=Models(self.models.target, None))


@dataclass(frozen=True)
class ModelSpec:
    """A target and a drafter that are known to fit each other and their devices, but have no weights yet."""

    config: EngineConfig
    files: Checkpoint
    placements: list[Placement]  # One for each replica.
    target: Target
    precision: Precision
    drafter_spec: DrafterSpec | None
    layout: Layout  # Its number of pages is not known yet.
    tokenizer_files: Checkpoint
    sampling_defaults: dict[str, Any]

    def budget(self, engines: int = 1) -> memory.MemoryBudget:
        """Estimate the memory before anything is loaded. `engines` share the weights, but not the cache."""
        weights = {"target weights": weight_bytes(self.target, self.precision)}
        if self.drafter_spec:
            weights["drafter weights"] = weight_bytes(self.drafter_spec.drafter, self.drafter_spec.precision)
        working = functools.partial(memory.estimate_working_bytes, target=self.target)
        # During a swap, the device holds two drafters.
        held = self.layout.captured_taps and memory.held_capture_bytes(self.layout, self.target)
        learning = held + weights["drafter weights"] if held else 0
        return memory.MemoryBudget(self._free_memory(), weights, working, engines, learning)

    def abstract_programs(self) -> Programs:
        """Return programs that can be lowered and compiled without the weights."""
        placement, spec = self.layout.placement, self.drafter_spec
        drafter = abstract_weights(spec.drafter, spec.precision, placement) if spec else None
        models = Models(abstract_weights(self.target, self.precision, placement), drafter)
        return Programs(memory.fit(self.config, self.layout, self.budget()), models)

    def load(self, engines: int = 1, target: Target | None = None) -> list[LoadedModel]:
        """Read the weights, and return a model for each replica.

        `target` may be given if it is already loaded on the same devices.
        """
        files, budget, ops = self.files, self.budget(engines), self.layout.ops
        if target is not None:
            budget = budget._replace(usable=budget.usable + budget.weights["target weights"])
        layout = memory.fit(self.config, self.layout, budget)
        tokenizer = load_tokenizer(self.config, self.tokenizer_files)
        eos = files.eos_token_ids | {tokenizer.eos_token_id if tokenizer else None}
        eos_ids = frozenset(token for token in eos if token is not None and 0 <= token < layout.vocab_size)

        with explain_out_of_memory("loading the weights", _SMALLER_WEIGHTS):
            drafter = self.drafter_spec.load() if self.drafter_spec else None
            if target is None:
                tensors, spare = files.tensors_for(self.target), self.target.spare_tensors
                target = load_weights(
                    self.target, files.name, tensors, ops, self.precision, spare, layout.placement, files
                )
            models = Models(target, drafter)
            copies = [models, *(placement.copy(models) for placement in self.placements[1:])]
        if not ops.on_host and memory.is_tight(self.config, layout, budget):
            # The measurement holds for this many slots at most, but the context may grow back.
            measured = self._measure(budget, layout, models)
            layout = memory.fit(self.config, replace(layout, caches=self.layout.caches), measured)
        if layout.max_len < self.layout.max_len:
            log.warning(
                "The KV cache has room for a context of %d tokens, not the model's %d.",
                layout.max_len,
                self.layout.max_len,
            )
        shared = tokenizer, eos_ids, self.sampling_defaults, self.tokenizer_files
        return [
            LoadedModel(self.config, files, replace(layout, placement=placement), copy, *shared)
            for placement, copy in zip(self.placements, copies, strict=True)
        ]

    def _measure(self, estimate: memory.MemoryBudget, layout: Layout, models: Models) -> memory.MemoryBudget:
        """Replace the estimate by the memory that the weights have left and the compiled round takes."""
        with explain_out_of_memory("compiling", "Lower max_num_seqs or max_num_batched_tokens"):
            working = Programs(replace(layout, num_pages=pages_for(layout.max_len)), models).working_bytes()
        usable = self._free_memory() + sum(estimate.weights.values())
        return estimate._replace(usable=usable, working=lambda _: working)

    def _free_memory(self) -> int:
        devices = [device for placement in self.placements for device in placement.devices]
        return self.layout.ops.memory_budget(self.config.gpu_memory_utilization, devices)


def model_spec(
    config: EngineConfig,
    prepare_drafter: Callable[[Setup], DrafterSpec] | None = None,
    card: str | None = None,
    devices: Sequence[Any] = (),
    ops: Backend | None = None,
) -> ModelSpec:
    """Read the configs, start the devices, and check that everything fits.

    `prepare_drafter` takes the place of the drafter that the settings name. `card` names a GPU to simulate in
    place of the real devices, and `devices` are then a compiler's stand-ins for it; without them, programs
    lower but do not compile. `ops` is a backend that has already been started.
    """
    dummy = config.load_format == "dummy"
    files = Checkpoint.open(config.model, config.revision, dummy)
    if target_of(files):
        config = resolve_target(config, files)
        files = Checkpoint.open(config.model, dummy=dummy)
    files = files.with_overrides(config.hf_overrides)
    family, speculative = family_of(files), config.speculative_config
    files.check_quantization(config.quantization)
    tokenizer_files, defaults = open_tokenizer_files(config, files), sampling_defaults(config, files)
    if speculative is not None:
        prepare_drafter = prepare_drafter or find_method(speculative, dummy)
    ops, simulated = (
        simulate_card(card, config.tensor_parallel_size, devices) if card else (ops or _start(config), None)
    )

    precision = Precision(
        files.dtype if config.dtype == "auto" else config.dtype, config.quantization, files.packing
    )
    ops, split = ops.for_dtype(precision.dtype), Split(config.tensor_parallel_size)
    scope = Scope(ops, precision.dtype, config.kv_cache_dtype, split, split)
    target = family(files, scope)
    placements = [simulated] if simulated else place_replicas(config, ops, target.config.parallel_sizes)
    drafter_spec = None
    if prepare_drafter is not None:
        drafter_spec = prepare_drafter(
            Setup(speculative or SpeculativeConfig(), config, target, files, scope, placements[0])
        )
    layout = memory.initial_layout(config, ops, placements[0], target, drafter_spec)
    return ModelSpec(
        config, files, placements, target, precision, drafter_spec, layout, tokenizer_files, defaults
    )


def load_model(
    config: EngineConfig, engines: int = 1, prepare_drafter: Callable[[Setup], DrafterSpec] | None = None
) -> LoadedModel:
    """Check and load a model that has a single replica."""
    [loaded] = model_spec(config, prepare_drafter).load(engines)
    return loaded


def _start(config: EngineConfig) -> Backend:
    ops = start_backend(config.kernels == "reference", config.gpu_memory_utilization)
    if ops.notice:
        log.warning("%s", ops.notice)
    if (
        config.kv_cache_dtype == "fp8"
        and ops.has_kernel("attention", "bfloat16")
        and not ops.has_kernel("attention", "fp8")
    ):
        log.warning("kv_cache_dtype='fp8' has no kernel on this device, so the much slower reference runs.")
    return after_trial(ops)


def resolve_target(config: EngineConfig, files: Checkpoint | None = None) -> EngineConfig:
    """If the model is really a drafter, return the settings for its target with it as the drafter."""
    if (target := target_of(files or Checkpoint.open(config.model, config.revision))) is None:
        return config
    given = config.speculative_config.model_dump(exclude_unset=True) if config.speculative_config else {}
    if given.get("model") not in (None, config.model):
        raise InputError(
            f"{config.model} is itself a drafter, so there is no place for {given['model']}. "
            f"Give {target} as the model."
        )
    speculative = SpeculativeConfig.of(**given | {"model": config.model, "revision": config.revision})
    return config.model_copy(update={"model": target, "revision": None, "speculative_config": speculative})
