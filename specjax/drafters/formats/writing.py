"""A drafter in speculators' or Z-Lab's layout."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from specjax.checkpoint import Checkpoint, TensorInfo, Tensors, tensor_shapes, writing
from specjax.drafters.formats.reading import (
    FORMAT_KEY,
    FORMAT_VERSION,
    DrafterConfig,
    fit_to_target,
    parse_config,
    publisher_of,
    read_config,
    with_target_conventions,
)
from specjax.drafters.loading import EMBEDDING, HEAD, drafter_tensors, read_table, reduced_vocabulary
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.layers.latent import LatentConfig
from specjax.models import Target, build_model
from specjax_kernels import Backend

log = logging.getLogger("specjax")

Arrays = dict[str, np.ndarray]

_ARCHITECTURES = {"eagle3": "Eagle3Speculator", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}
_BLOCK_KEYS = {"block_size", "sample_from_anchor", "mask_token_id"}
_SPECULATORS_KEYS = {
    "eagle3": {"norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"},
    "dflash": _BLOCK_KEYS,
    "dspark": _BLOCK_KEYS
    | {"markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"},
}
_ZLAB_KEYS = {"input_embedding_scale", "output_multiplier", "final_logit_softcapping"}


def vocabulary_maps(ids: np.ndarray | None, vocab: int) -> Arrays:
    if ids is None:
        return {}
    return {"d2t": ids.astype(np.int64) - np.arange(len(ids)), "t2d": np.isin(np.arange(vocab), ids)}


def borrowed_tensors(
    config: DrafterConfig, ids: np.ndarray | None, files: Checkpoint, target: Target
) -> Tensors:
    """The target's tensors that speculators writes into a drafter's file."""
    chain, tensors = config.block_drafts is None, {}
    if chain:
        tensors[EMBEDDING] = files.tensors[next(iter(tensor_shapes(target.tables.embedding)))]
    if ids is not None:
        tensors[HEAD] = TensorInfo.of(read_table(files, target.tables.head, ids))
    elif chain:
        tensors[HEAD] = files.tensors[next(iter(tensor_shapes(target.tables.head)))]
    return tensors


def _layers(config: DrafterConfig) -> dict[str, Any]:
    """As transformers spells them."""
    body, window = config.body, max(mask.window or 0 for mask in config.masks) or None
    plain = body.rope.rope_type == "default"
    rope = body.rope.model_dump(
        exclude_defaults=True, exclude={"original_max_position_embeddings"} if plain else None
    )
    return body.model_dump(exclude={"rope"}) | {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "hidden_act": "silu",
        "num_key_value_heads": body.kv_heads,
        "head_dim": body.head_size,
        "tie_word_embeddings": False,
        "rope_parameters": rope,
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "layer_types": ["sliding_attention" if mask.window else "full_attention" for mask in config.masks],
    }


def speculators_config(config: DrafterConfig, target: Target) -> dict[str, Any]:
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": config.speculative_tokens or config.block_drafts or 3,
    }
    chain = config.block_drafts is None
    return {
        "architectures": [_ARCHITECTURES[config.method]],
        "speculators_model_type": config.method,
        "draft_vocab_size": config.head_rows,
        "target_hidden_size": config.target_hidden_size,
        "eagle_" * chain + "aux_hidden_state_layer_ids": config.taps,
        **config.model_dump(include=_SPECULATORS_KEYS[config.method]),
        # vLLM applies this to the layers without a window too.
        **({} if chain else {"sliding_window_non_causal": not any(mask.causal for mask in config.masks)}),
        "speculators_config": {
            "algorithm": config.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": config.target_name, "architectures": []},
        },
        "transformer_layer_config": _layers(config),
    }


def zlab_config(config: DrafterConfig, target: Target) -> dict[str, Any]:
    if config.method != "dflash":
        raise InputError(
            f"Z-Lab's layout cannot express the method {config.method}. Use the speculators layout."
        )
    by_type = all(mask.causal == (mask.window is not None) for mask in config.masks)
    implied = with_target_conventions(config.model_construct(), target)
    return {
        "architectures": ["DFlashDraftModel"],
        FORMAT_KEY: FORMAT_VERSION,
        **_layers(config),
        "block_size": config.block_size,
        "num_target_layers": target.config.num_hidden_layers,
        "dflash_config": {
            "mask_token_id": config.mask_token_id,
            "target_layer_ids": [tap - 1 for tap in config.taps or ()],
            **{
                key: getattr(config, key)
                for key in sorted(_ZLAB_KEYS)
                if getattr(config, key) != getattr(implied, key)
            },
        },
        **({} if by_type else {"is_causal": config.masks[0].causal}),
    }


LAYOUTS: dict[str, tuple[str, Callable[[DrafterConfig, Target], dict[str, Any]]]] = {
    "speculators": ("speculators", speculators_config),
    "zlab": ("Z-Lab", zlab_config),
}


def _meaning(config: DrafterConfig, target: Target) -> dict[str, Any]:
    """What decides a drafter's drafts, besides its weights."""
    keys = {*_SPECULATORS_KEYS[config.method], *_ZLAB_KEYS, "logit_scale", "masks", "qk_norm"}
    reads_last = target.config.num_hidden_layers in (config.taps or ())
    return config.model_dump(include=keys) | {
        "draft_vocab_size": config.head_rows,
        "target_hidden_size": config.tap_width,
        "latent attention": isinstance(config.body, LatentConfig),
        "the last layer's tap, which only Z-Lab's layout takes after the final norm": reads_last
        and config.last_tap_is_normed,
    }


def config_in(layout: str, config: DrafterConfig, target: Target) -> dict[str, Any]:
    """Refuses whatever would be read back with another meaning."""
    publisher, write = LAYOUTS[layout]
    raw = json.loads(json.dumps(write(config, target)))
    read_back = parse_config(publisher, raw, config.method)
    ours, theirs = (
        _meaning(x, target)
        for x in (config, with_target_conventions(read_back, target) if layout == "zlab" else read_back)
    )
    if lost := [key for key in ours if ours[key] != theirs[key]]:
        raise InputError(
            f"The {publisher} layout cannot express this drafter's {'; '.join(lost)}. Keep it in its own "
            "layout."
        )
    return raw


def _completed(raw: dict[str, Any], config: DrafterConfig) -> dict[str, Any]:
    """With the keys that vLLM needs, if an earlier specjax wrote it without them."""
    if "transformer_layer_config" not in raw:
        return {"hidden_act": "silu"} | raw
    if "hidden_act" in (layers := raw["transformer_layer_config"]):
        return raw
    sees_all = not any(mask.causal for mask in config.masks)
    return (
        raw
        | {"transformer_layer_config": layers | {"hidden_act": "silu"}}
        | ({"sliding_window_non_causal": True} if sees_all else {})
    )


def warn_if_vllm_cannot_run(name: str, config: DrafterConfig) -> None:
    if config.method == "dflash" and config.sample_from_anchor:
        log.warning(
            "%s is a DFlash with sample_from_anchor, which vLLM refuses or runs with hardly a draft "
            "accepted. For vLLM, train one without it; --init starts from this one's weights.",
            name,
        )


def in_layout(checkpoint: Checkpoint, layout: str, target_name: str | None) -> tuple[dict[str, Any], Tensors]:
    """A drafter's config and tensors, with those that it left to its target where the layout wants them."""
    name, config = checkpoint.name, read_config(checkpoint)
    if not (target_name := target_name or config.target_name):
        raise InputError(f"{name} does not name its target. Give --target.")
    files = Checkpoint.open(target_name)
    target = build_model(files, Scope(Backend(), files.dtype))
    config = fit_to_target(name, config, target.config).model_copy(
        update={"target_name": config.target_name or target_name}
    )
    if "dflash_config" in checkpoint.config:
        config = with_target_conventions(config, target)
    stays = publisher_of(checkpoint.config) == LAYOUTS[layout][0]
    raw = _completed(checkpoint.config, config) if stays else config_in(layout, config, target)
    if not stays and checkpoint.optional_file("mask_embedding.pt"):
        raise InputError(
            f"The {LAYOUTS[layout][0]} layout cannot express a mask_embedding.pt. Keep {name} in its own "
            "layout."
        )

    warn_if_vllm_cannot_run(name, config)
    tensors = drafter_tensors(checkpoint)
    ids = reduced_vocabulary(name, config, tensors)
    if layout == "speculators":
        maps = {key: TensorInfo.of(x) for key, x in vocabulary_maps(ids, config.body.vocab_size).items()}
        tensors = (
            (borrowed_tensors(config, ids, files, target) if {EMBEDDING, HEAD} - tensors.keys() else {})
            | maps
            | tensors
        )
    elif not stays:
        for key, table in zip((EMBEDDING, HEAD), target.tables, strict=True):
            if key in tensors and not np.array_equal(tensors.pop(key).read(), read_table(files, table)):
                raise InputError(
                    f"Z-Lab's layout cannot express a {key} of its own. Use the speculators layout."
                )
        tensors = {
            key: info
            for key, info in tensors.items()
            if key not in ("d2t", "t2d") and not key.startswith("verifier_")
        }
    return {key: value for key, value in raw.items() if key != "quantization_config"}, tensors


def write_drafter(folder: Path, raw: dict[str, Any], tensors: Arrays, card: str | None) -> None:
    """The config comes last, so a folder that has one is whole."""
    with writing(folder / "model.safetensors") as path:
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, {"format": "pt"}
        )
    if card is not None:
        with writing(folder / "README.md") as path:
            path.write_text(card, encoding="utf-8")
    with writing(folder / "config.json") as path:
        path.write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def check_unused(folder: Path) -> None:
    if folder.is_file() or any(
        (folder / name).exists() for name in ("config.json", "model.safetensors", "README.md")
    ):
        raise InputError(
            f"Writing to {folder} would overwrite what is there. Choose another folder, or empty it."
        )
