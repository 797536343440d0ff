"""The configs of speculators, Z-Lab, DeepSpec and EAGLE/SpecForge, read into one form."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from specjax.checkpoint import Checkpoint
from specjax.config.base import explain
from specjax.errors import CheckpointError, InputError
from specjax.layers.config import DecoderConfig
from specjax.layers.latent import LatentConfig
from specjax.models import Target
from specjax.models.qwen3 import Qwen3Config
from specjax_kernels import Mask

FORMAT_KEY, FORMAT_VERSION = "specjax_format_version", 1  # Of the drafters that specjax trains.

_METHODS = ("eagle3", "dflash", "dspark")
_LAYER_STYLES = {"llama": DecoderConfig, "qwen3": Qwen3Config}
_LATENT_STYLES = dict.fromkeys(["deepseek_v2", "deepseek_v3", "kimi_k2"], LatentConfig)  # For EAGLE-3 alone.
_OTHER_ARCHITECTURES = ("dflash2", "peagle", "dspine", "xpress", "domino")
# Any true value calls for math that is not implemented.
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
# Only these values are implemented.
_FIXED_KEYS = {
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


class DrafterConfig(BaseModel):
    """A drafter that reads the target's hidden states. Fields keep their publishers' names."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    method: str
    body: DecoderConfig
    qk_norm: bool
    masks: tuple[Mask, ...]  # One for each layer.
    taps: tuple[int, ...] | None
    last_tap_is_normed: bool = False  # Z-Lab reads transformers' states, of which the last is.
    speculative_tokens: PositiveInt | None = None
    target_name: str | None = None
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    logit_scale: float = 1.0
    # EAGLE-3.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # DFlash and DSpark.
    block_size: PositiveInt = 16
    sample_from_anchor: bool = False
    mask_token_id: NonNegativeInt | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    # DSpark.
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    @property
    def head_rows(self) -> int:
        return self.draft_vocab_size or self.body.vocab_size

    @property
    def tap_width(self) -> int:
        return self.target_hidden_size or self.body.hidden_size

    @property
    def block_drafts(self) -> int | None:
        """The drafts in a whole block. A chain has no such limit."""
        return None if self.method in ("eagle3", "mtp") else self.block_size - (not self.sample_from_anchor)


def _object(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def _architecture(raw: dict[str, Any]) -> str:
    named = raw.get("architectures") or ""
    return " ".join(map(str, named)) if isinstance(named, list) else str(named)


def _unsupported(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"The drafter {name} uses {what}, which specjax does not implement. Choose a dense EAGLE-3, DFlash "
        "or DSpark drafter with Llama or Qwen3 layers."
    )


def declared_target(raw: dict[str, Any]) -> str | None:
    """The target that a speculators config names, or one of specjax's own."""
    name = raw.get("target_name") or _object(_object(raw.get("speculators_config")).get("verifier")).get(
        "name_or_path"
    )
    return name if isinstance(name, str) else None


def publisher_of(raw: dict[str, Any]) -> str:
    if raw.get("speculators_model_type"):
        return "speculators"
    if "DFlash" in _architecture(raw):
        return "Z-Lab"
    return "DeepSpec" if "target_layer_ids" in raw else "EAGLE or SpecForge"


def detect_method(checkpoint: Checkpoint) -> str | None:
    """None for an ordinary language model."""
    raw, architecture = checkpoint.config, _architecture(checkpoint.config)
    declared = raw.get("speculators_model_type")
    if architecture == "MTPDraftModel" or raw.get("model_type") == "gemma4_assistant":
        return "mtp"
    if declared and declared not in _METHODS:
        raise _unsupported(checkpoint.name, f"speculators_model_type {declared!r}")
    if any(other in architecture.lower() for other in _OTHER_ARCHITECTURES):
        raise _unsupported(checkpoint.name, f"the architecture {architecture}")
    if declared:
        return str(declared)
    if "DSpark" in architecture:
        settings = raw | _object(raw.get("dflash_config"))
        return "dspark" if settings.get("markov_rank") or settings.get("enable_confidence_head") else "dflash"
    if "DFlash" in architecture:
        return "dflash"
    if "Eagle3" in architecture or raw.get("draft_vocab_size"):
        return "eagle3"
    return "eagle3" if raw.get("num_hidden_layers") == 1 and _has_midlayer(checkpoint) else None


def _has_midlayer(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("midlayer.") for name in checkpoint.tensors_of_either_format())


def read_config(checkpoint: Checkpoint) -> DrafterConfig:
    method = detect_method(checkpoint)
    if method is None:
        raise InputError(
            f'{checkpoint.name} is an ordinary language model. Leave "method" out, or make it "draft_model".'
        )
    if method not in _METHODS:
        raise InputError(f'{checkpoint.name} is a drafter for {method}. Leave "method" out.')
    return parse_config(checkpoint.name, checkpoint.config, method)


def parse_config(name: str, raw: dict[str, Any], method: str) -> DrafterConfig:
    body = _object(raw.get("transformer_layer_config", raw))
    settings = body | _object(raw) | _object(raw.get("eagle_config")) | _object(raw.get("dflash_config"))
    try:
        _check_variant(name, settings, body, method)
        layers = {
            key: value for key, value in body.items() if key not in ("layer_types", "use_sliding_window")
        }
        nulls = {key: None for key in LatentConfig.keeps_null if key not in body}
        decoder = (_LAYER_STYLES | _LATENT_STYLES)[body.get("model_type", "llama")].model_validate(
            nulls | layers
        )
        decoder = _with_trained_rope(decoder, settings)
        defaults, facts = _by_publisher(raw, settings, method)
        derived = {
            "method": method,
            "body": decoder,
            "qk_norm": method != "eagle3" or body.get("model_type") == "qwen3",
            "masks": _masks(name, settings, method, decoder.num_hidden_layers),
        }
        config = DrafterConfig.model_validate(defaults | settings | facts | derived)
    except ValidationError as error:
        raise CheckpointError(f"Cannot run the config.json of {name}: {explain(error)}") from None
    except (TypeError, LookupError, AttributeError) as error:
        raise CheckpointError(
            f"The config.json of {name} is malformed ({error}). Download it again."
        ) from error
    _check_consistent(name, config)
    return config


def _with_trained_rope(body: DecoderConfig, settings: dict[str, Any]) -> DecoderConfig:
    """Z-Lab's Kimi K2.5 drafter was trained with YaRN's usual scale, which its `mscale` keys cancel."""
    rope = body.rope
    is_kimi = (
        (settings.get("target_layer_ids"), settings.get("num_target_layers")) == ([1, 12, 24, 35, 47, 58], 61)
        and (body.hidden_size, body.vocab_size) == (7168, 163840)
        and (rope.rope_type, rope.factor, rope.mscale, rope.mscale_all_dim) == ("yarn", 64, 1, 1)
    )
    if not is_kimi or _architecture(settings) != "DFlashDraftModel" or rope.attention_factor is not None:
        return body
    scaled = rope.model_copy(update={"attention_factor": 1 + 0.1 * math.log(rope.factor)})
    return body.model_copy(update={"rope": scaled})


def _by_publisher(
    raw: dict[str, Any], settings: dict[str, Any], method: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Defaults for the keys that a publisher leaves out, and the fields that its keys stand for."""
    if raw.get("speculators_model_type"):
        proposals = _object(raw.get("speculators_config")).get("proposal_methods") or [{}]
        defaults: dict[str, Any] = {"block_size": 8, "norm_before_residual": True}  # The second is vLLM's.
        if method == "dspark":
            defaults |= {
                "markov_rank": 256,
                "enable_confidence_head": True,
                "confidence_head_with_markov": True,
            }
            # vLLM and speculators differ on this default, but only anchor-first fills a whole block.
            defaults["sample_from_anchor"] = proposals[0].get("speculative_tokens") == raw.get(
                "block_size", 8
            )
        return defaults, {
            "taps": raw.get("eagle_aux_hidden_state_layer_ids") or raw.get("aux_hidden_state_layer_ids"),
            "speculative_tokens": proposals[0].get("speculative_tokens"),
            "target_name": declared_target(raw),
        }

    # These count the layer that made a state, where a tap counts the layer that it enters.
    nested = _object(raw.get("eagle_config")).get("eagle_aux_hidden_state_layer_ids")
    made_by = settings.get("target_layer_ids") or settings.get("dspark_target_layer_ids") or nested
    taps = [layer + 1 for layer in made_by] if made_by else settings.get("layer_ids")
    # TorchSpec's Kimi drafters are trained on ids from 1, and its exporter adds the 1 itself.
    if nested and nested[0] != 1 and raw.get("model_type") in _LATENT_STYLES:
        taps = nested
    anchor_first = "DSpark" in _architecture(raw) and not settings.get("dspark_bonus_anchor")
    return {"sample_from_anchor": anchor_first}, {
        "taps": raw.get("eagle_aux_hidden_state_layer_ids") or taps,
        "last_tap_is_normed": "dflash_config" in raw,
    }


def _masks(name: str, settings: dict[str, Any], method: str, layers: int) -> list[Mask]:
    kinds = settings.get("layer_types") or ["full_attention"] * layers
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise _unsupported(name, f"layer_types {kinds} for {layers} layers")
    masks = []
    for kind in kinds:
        slides = kind == "sliding_attention"
        causal = slides and not settings.get("sliding_window_non_causal")
        causal = settings.get("is_causal", settings.get("causal", causal))
        window = settings.get("swa_window_size") or settings.get("sliding_window")
        masks.append(
            Mask(causal or method == "eagle3", window if slides or settings.get("use_swa") else None)
        )
    return masks


def check_version(name: str, raw: dict[str, Any]) -> None:
    if raw.get(FORMAT_KEY, 1) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{name} has {FORMAT_KEY} {raw[FORMAT_KEY]}. Upgrade specjax to read it.")


def _check_variant(name: str, settings: dict[str, Any], body: dict[str, Any], method: str) -> None:
    check_version(name, settings)
    # Such a config is a copy of its target's. Its layers are dense, whatever it says of experts.
    if method != "eagle3" or body.get("model_type") not in _LATENT_STYLES:
        for key in filter(settings.get, _OTHER_KEYS):
            raise _unsupported(name, f"{key}={settings[key]!r}")
        if body.get("model_type", "llama") not in _LAYER_STYLES:
            raise _unsupported(name, f"layers of model_type {body['model_type']!r}")
    if settings.get("projector_type", "dspark") != "dspark":
        raise _unsupported(name, f"projector_type {settings['projector_type']!r}")
    for key, value in _FIXED_KEYS.items():
        if settings.get(key, value) != value:
            raise _unsupported(name, f"{key}={settings[key]!r}")
    if method == "eagle3" and "ttt_length" in settings and body.get("num_hidden_layers", 1) > 1:
        raise _unsupported(name, "DeepSpec's EAGLE-3 with more than one layer")


def _check_consistent(name: str, config: DrafterConfig) -> None:
    vocab = config.body.vocab_size
    blocks = config.block_drafts is not None
    problems = {
        f"draft_vocab_size {config.head_rows} exceeds vocab_size {vocab}": config.head_rows > vocab,
        "it does not say which target layers to read": blocks
        and not config.taps
        and not config.last_tap_is_normed,
        f"mask_token_id is {config.mask_token_id}, not an id below {vocab}": blocks
        and (config.mask_token_id is None or config.mask_token_id >= vocab),
        "a block_size of 1 leaves no room for a draft": config.block_drafts == 0,
        "sliding_window is below 1": any(
            mask.window is not None and mask.window < 1 for mask in config.masks
        ),
    }
    for problem in filter(problems.__getitem__, problems):
        raise CheckpointError(f"Cannot run the config.json of {name}: {problem}. Repair it.")


def fit_to_target(name: str, config: DrafterConfig, target: DecoderConfig) -> DrafterConfig:
    """Refuse a drafter that was made for another target, and fill in default taps."""
    num_layers = target.num_hidden_layers
    advice = f"Use it with {config.target_name or 'the target that it was trained for'}."
    for key, ours, theirs in (
        ("hidden_size", config.tap_width, target.hidden_size),
        ("vocab_size", config.body.vocab_size, target.vocab_size),
        ("num_hidden_layers", config.num_target_layers or num_layers, num_layers),
    ):
        if ours != theirs:
            raise InputError(
                f"The drafter {name} is for a target with {key} {ours}, but this one has {theirs}. {advice}"
            )
    taps = with_default_taps(config, num_layers).taps or ()
    if not all(0 <= tap <= num_layers for tap in taps) and config.method != "mtp":
        raise InputError(
            f"The drafter {name} reads the states that enter layers {list(taps)}, but the target has "
            f"{num_layers} layers. {advice}"
        )
    return config.model_copy(update={"taps": taps})


def with_default_taps(config: DrafterConfig, num_layers: int) -> DrafterConfig:
    return config.model_copy(update={"taps": config.taps or _default_taps(config, num_layers)})


def with_target_conventions(config: DrafterConfig, target: Target) -> DrafterConfig:
    """Z-Lab's drafters use Gemma's tables as Gemma does, unless their config says otherwise."""
    implied = {
        "input_embedding_scale": target.embedding_scale,
        "final_logit_softcapping": target.logit_cap or 0,
    }
    return config.model_copy(update={key: implied[key] for key in implied.keys() - config.model_fields_set})


def _default_taps(config: DrafterConfig, num_layers: int) -> tuple[int, ...]:
    if config.method == "eagle3":
        return 2, num_layers // 2, num_layers - 3
    layers = config.body.num_hidden_layers  # Z-Lab spreads one tap for each.
    if layers == 1:
        return (num_layers // 2 + 1,)
    return tuple(round(1 + index * (num_layers - 4) / (layers - 1)) + 1 for index in range(layers))
