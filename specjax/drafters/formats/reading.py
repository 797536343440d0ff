"""Reading drafter checkpoints in the layouts of speculators, Z-Lab, DeepSpec and EAGLE or SpecForge.

A layout is a publisher's way of naming config keys and tensors. This module reads what all the methods in a
layout share. The keys that belong to a single method are read by that method's subclass of `DrafterConfig`.
"""

from __future__ import annotations

import re
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from specjax.checkpoint import Checkpoint, Tensors, check_tensors, tensor_shapes
from specjax.config.base import explain
from specjax.errors import CheckpointError, InputError
from specjax.layers.basic import Scope, Vocabulary
from specjax.layers.config import DecoderConfig
from specjax.layers.latent import LatentConfig
from specjax.models import Target, build_model
from specjax.models.qwen3 import Qwen3Config
from specjax_kernels import Backend, Mask

Arrays = dict[str, np.ndarray]

FORMAT_KEY, FORMAT_VERSION = "specjax_format_version", 1  # In the config of a drafter that specjax trained.
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MASK_FILE = "mask_embedding.pt"  # A vector that some drafters use in place of the mask token's embedding.
# Tensors that no module loads: the maps of a reduced head, what only training needs, and what is derived.
SPARE = r"d2t|t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq"
SHAPES_ONLY = Scope(Backend(), "bfloat16")  # For modules that are built to list their tensors, and never run.

_LAYER_STYLES = {"llama": DecoderConfig, "qwen3": Qwen3Config, "gpt_oss": DecoderConfig}
# A true value for any of these keys calls for math that specjax does not implement.
_OTHER_KEYS = (
    "add_swa_attention_sink_bias",
    "attention_sink_bias",
    "attention_value_scale",
    "conv_kernel_size",
    "kv_lora_rank",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
)
# For these keys, specjax implements only the value given here.
_FIXED_KEYS = {
    "is_neox_style": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


class DrafterConfig(BaseModel):
    """The config of a drafter that reads the target's hidden states, in one form for all publishers.

    A method subclasses it, adds its own keys as fields under their publishers' names, and overrides the
    hooks that it needs.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    method: ClassVar[str]
    architecture: ClassVar[str]  # The "architectures" entry that specjax writes.
    taps_key: ClassVar[str] = "aux_hidden_state_layer_ids"  # The key for the taps in speculators' layout.
    latent_types: ClassVar[tuple[str, ...]] = ()  # The model types with latent attention that it may have.
    reduces_head: ClassVar[bool] = True  # Whether its head may cover only a part of the vocabulary.

    body: DecoderConfig  # The shape of the drafter's own layers.
    qk_norm: bool
    masks: tuple[Mask, ...]  # One for each layer.
    taps: tuple[int, ...] | None
    # Z-Lab's layout follows transformers, whose last hidden state has had the final norm, and uses the
    # target's tables as the target does.
    follows_transformers: bool = False
    speculative_tokens: PositiveInt | None = None
    target_name: str | None = None
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    logit_scale: float = 1.0
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0

    @classmethod
    def parse(cls, name: str, raw: dict[str, Any]) -> Self:
        """Read the content of a config.json, and refuse a drafter that specjax cannot run."""
        body = as_object(raw.get("transformer_layer_config", raw))
        nested = as_object(raw.get("eagle_config")) | as_object(raw.get("dflash_config"))
        keys = body | as_object(raw) | nested
        try:
            check_version(name, keys)
            decoder = _read_layers(name, keys, body, cls)
            keys |= {"body": decoder, "qk_norm": body.get("model_type") == "qwen3"}
            keys = cls.complete(name, raw, keys | _layout_fields(raw, keys, cls.latent_types))
            config = cls.model_validate(keys | {"masks": _masks(name, keys, decoder.num_hidden_layers)})
        except ValidationError as error:
            raise CheckpointError(f"Cannot run the config.json of {name}: {explain(error)}") from None
        except (TypeError, LookupError, AttributeError) as error:
            message = f"The config.json of {name} is malformed ({error}). Download it again."
            raise CheckpointError(message) from error
        for problem in (problem for problem, is_present in config.problems().items() if is_present):
            raise CheckpointError(f"Cannot run the config.json of {name}: {problem}. Repair it.")
        return config

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint that has no `speculators_model_type` belongs to this method."""
        return cls.architecture in architecture_of(checkpoint.config)

    @classmethod
    def complete(cls, name: str, raw: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        """Apply the method's defaults and rules to `keys`, and return the result.

        `keys` is the config with its nested objects flattened, plus `body`, `qk_norm` and `taps`.
        """
        return keys

    @classmethod
    def training_keys(cls, layout: str, unused_token: int) -> dict[str, Any]:
        """The number of layers and the method's own keys for a new drafter. A user may override them."""
        return {"num_hidden_layers": 1}

    @classmethod
    def implied_keys(cls, keys: dict[str, Any], num_drafts: int) -> dict[str, Any]:
        """The keys of a new drafter that follow from its other keys and from the N that it is trained for."""
        return {}

    def problems(self) -> dict[str, bool]:
        """Descriptions of the contradictions that a config can have, and whether this config has each."""
        vocab, windows = self.body.vocab_size, [mask.window for mask in self.masks if mask.window is not None]
        return {
            f"draft_vocab_size {self.head_rows} exceeds vocab_size {vocab}": self.head_rows > vocab,
            f"{self.method} has no draft_vocab_size below vocab_size": self.head_rows < vocab
            and not self.reduces_head,
            "sliding_window is below 1": any(window < 1 for window in windows),
        }

    def default_taps(self, num_layers: int) -> tuple[int, ...]:
        """The taps of a drafter whose config names none, for a target with `num_layers` layers."""
        return (num_layers,)

    def zlab_keys(self) -> dict[str, Any]:
        """The method's own keys in Z-Lab's layout, if that layout can express the method."""
        raise InputError(
            f"Z-Lab's layout cannot express the method {self.method}. Use the speculators layout."
        )

    def warn_if_vllm_cannot_run(self, name: str) -> None:
        """Log a warning if this variant of the method does not work in vLLM."""

    @property
    def head_rows(self) -> int:
        """The number of tokens that the drafter's head scores."""
        return self.draft_vocab_size or self.body.vocab_size

    @property
    def spare_tensors(self) -> str:
        """A pattern for the tensors that the drafter's file may hold and its module not use."""
        return SPARE

    @property
    def tap_width(self) -> int:
        return self.target_hidden_size or self.body.hidden_size

    @property
    def block_drafts(self) -> int | None:
        """The number of drafts in the trained block, or None if the drafter makes its drafts one by one."""
        return None

    def own_keys(self) -> dict[str, Any]:
        """The fields that the method's subclass adds."""
        return self.model_dump(exclude=set(DrafterConfig.model_fields))

    def with_taps(self, num_layers: int) -> Self:
        return self.model_copy(update={"taps": self.taps or self.default_taps(num_layers)})

    def fit_to(self, name: str, target: Target) -> Self:
        """Refuse a drafter that was made for another target, and fill in the defaults that a target sets."""
        num_layers = target.config.num_hidden_layers
        advice = f"Use it with {self.target_name or 'the target that it was trained for'}."
        for key, ours in (
            ("hidden_size", self.tap_width),
            ("vocab_size", self.body.vocab_size),
            ("num_hidden_layers", self.num_target_layers or num_layers),
        ):
            if ours != (theirs := getattr(target.config, key)):
                raise InputError(
                    f"The drafter {name} is for a target with {key} {ours}, but this one has {theirs}. "
                    f"{advice}"
                )
        config = self.with_taps(num_layers)
        if not all(0 <= tap <= num_layers for tap in config.taps or ()):
            raise InputError(
                f"The drafter {name} reads the states that enter layers {list(config.taps or ())}, but the "
                f"target has {num_layers} layers. {advice}"
            )
        return config.with_conventions_of(target)

    def with_conventions_of(self, target: Target) -> Self:
        """In Z-Lab's layout, the target's embedding scale and logit cap are the config's defaults."""
        implied = target_conventions(target) if self.follows_transformers else {}
        return self.model_copy(update={key: implied[key] for key in implied.keys() - self.model_fields_set})


def open_target(name: str) -> Target:
    """Build a target from its config alone, to check a drafter against it."""
    return build_model(Checkpoint.open(name, dummy=True), SHAPES_ONLY)


def target_conventions(target: Target) -> dict[str, float]:
    """How the target scales its embedding and caps its logits. Only Gemma does either."""
    return {"input_embedding_scale": target.embedding_scale, "final_logit_softcapping": target.logit_cap or 0}


def as_object(value: Any) -> dict[str, Any]:
    """A JSON object without its null values. Anything that is not an object counts as an empty one."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def architecture_of(raw: dict[str, Any]) -> str:
    named = raw.get("architectures") or ""
    return " ".join(map(str, named)) if isinstance(named, list) else str(named)


def unsupported(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"The drafter {name} uses {what}, which specjax does not implement. Choose a dense EAGLE-3, DFlash "
        "or DSpark drafter with Llama or Qwen3 layers."
    )


def declared_target(raw: dict[str, Any]) -> str | None:
    """The target that a config names. Only speculators and `specjax train` record the target."""
    verifier = as_object(as_object(raw.get("speculators_config")).get("verifier"))
    name = raw.get("target_name") or verifier.get("name_or_path")
    return name if isinstance(name, str) else None


def publisher_of(raw: dict[str, Any]) -> str:
    """The publisher whose layout a config follows."""
    if raw.get("speculators_model_type"):
        return "speculators"
    if "DFlash" in architecture_of(raw):
        return "Z-Lab"
    return "DeepSpec" if "target_layer_ids" in raw else "EAGLE or SpecForge"


def _read_layers(
    name: str, keys: dict[str, Any], body: dict[str, Any], method: type[DrafterConfig]
) -> DecoderConfig:
    """The shape of the drafter's layers. Keys that ask for math which specjax lacks are refused."""
    kind = body.get("model_type", "llama")
    # A latent config is a copy of its target's. The drafter's layers are dense, whatever it says of experts.
    if kind not in method.latent_types:
        for key in (key for key in _OTHER_KEYS if keys.get(key) and key not in method.model_fields):
            raise unsupported(name, f"{key}={keys[key]!r}")
        if kind not in _LAYER_STYLES:
            raise unsupported(name, f"layers of model_type {kind!r}")
    for key, value in _FIXED_KEYS.items():
        if keys.get(key, value) != value:
            raise unsupported(name, f"{key}={keys[key]!r}")
    layers = {key: value for key, value in body.items() if key not in ("layer_types", "use_sliding_window")}
    nulls = dict.fromkeys(LatentConfig.keeps_null)
    return _LAYER_STYLES.get(kind, LatentConfig).model_validate(nulls | layers)


def _layout_fields(
    raw: dict[str, Any], keys: dict[str, Any], latent_types: tuple[str, ...]
) -> dict[str, Any]:
    """The fields of `DrafterConfig` that each publisher spells in its own way."""
    eagle_taps = raw.get("eagle_aux_hidden_state_layer_ids")
    if raw.get("speculators_model_type"):
        proposals = as_object(raw.get("speculators_config")).get("proposal_methods") or [{}]
        return {
            "taps": eagle_taps or raw.get("aux_hidden_state_layer_ids"),
            "speculative_tokens": proposals[0].get("speculative_tokens"),
            "target_name": declared_target(raw),
        }

    # These keys number a state by the layer that made it, while a tap is numbered by the layer it enters.
    nested = as_object(raw.get("eagle_config")).get("eagle_aux_hidden_state_layer_ids")
    made_by = keys.get("target_layer_ids") or keys.get("dspark_target_layer_ids") or nested
    taps = [layer + 1 for layer in made_by] if made_by else keys.get("layer_ids")
    # TorchSpec's Kimi drafters are trained on ids that start at 1, and its exporter adds the 1 itself.
    if nested and nested[0] != 1 and raw.get("model_type") in latent_types:
        taps = nested
    return {"taps": eagle_taps or taps, "follows_transformers": "dflash_config" in raw}


def _masks(name: str, keys: dict[str, Any], layers: int) -> list[Mask]:
    """The attention mask of each layer. A layer with a window is causal unless the config says otherwise."""
    kinds = keys.get("layer_types") or ["full_attention"] * layers
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise unsupported(name, f"layer_types {kinds} for {layers} layers")
    masks = []
    for kind in kinds:
        slides = kind == "sliding_attention"
        causal = slides and not keys.get("sliding_window_non_causal")
        causal = keys.get("is_causal", keys.get("causal", causal))
        window = keys.get("swa_window_size") or keys.get("sliding_window")
        masks.append(Mask(causal, window if slides or keys.get("use_swa") else None))
    return masks


def check_version(name: str, raw: dict[str, Any]) -> None:
    """Refuse a drafter that a later version of specjax wrote."""
    if raw.get(FORMAT_KEY, 1) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{name} has {FORMAT_KEY} {raw[FORMAT_KEY]}. Upgrade specjax to read it.")


def speculators_name(name: str) -> str:
    """The name that speculators gives to a tensor of any layout."""
    name = name.removeprefix("model.").replace("_codebook.weight", "_codebook")
    return re.sub(r"^midlayer\.", "layers.0.", name)


def drafter_tensors(checkpoint: Checkpoint) -> Tensors:
    """The checkpoint's tensors, under the names that speculators uses."""
    return {speculators_name(name): info for name, info in checkpoint.tensors_of_either_format().items()}


def reduced_vocabulary(name: str, config: DrafterConfig, tensors: Tensors) -> np.ndarray | None:
    """The target's id for each row of the head, or None if the head has them all, in order."""
    rows, vocab = config.head_rows, config.body.vocab_size
    if "d2t" not in tensors:
        if rows < vocab:
            raise CheckpointError(f"{name} has draft_vocab_size {rows} but no d2t tensor. Download it again.")
        return None
    offsets = tensors["d2t"].read()
    ids = np.arange(offsets.size) + offsets.ravel().astype(np.int64)
    if offsets.shape != (rows,) or len(np.unique(ids)) < rows or ids.min() < 0 or ids.max() >= vocab:
        raise CheckpointError(
            f"d2t of {name} should hold {rows} offsets to distinct ids below {vocab}. Download it again."
        )
    return ids.astype(np.int32) if rows < vocab or offsets.any() else None


def read_table(checkpoint: Checkpoint, table: Vocabulary, rows: np.ndarray | None = None) -> np.ndarray:
    """Read a target's embedding or head, or some `rows` of it, from the target's files."""
    [name] = tensor_shapes(table)
    check_tensors(table, checkpoint.name, checkpoint.tensors, spare=".*")
    whole = checkpoint.tensors[name].read()
    return whole if rows is None else whole[rows]
