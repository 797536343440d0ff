"""Writing a drafter in speculators' or Z-Lab's layout, the two that vLLM loads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from specjax.checkpoint import Checkpoint, TensorInfo, Tensors, tensor_shapes, writing
from specjax.checkpoint.cache_scales import is_cache_scale
from specjax.drafters.formats import reading
from specjax.drafters.formats.reading import EMBEDDING, HEAD, MASK_FILE, Arrays, DrafterConfig, read_table
from specjax.errors import InputError
from specjax.layers.latent import LatentConfig
from specjax.models import Target, build_model

LAYOUTS = {"speculators": "speculators", "zlab": "Z-Lab"}  # Each layout's publisher, by the flag's value.
_ZLAB_KEYS = {"input_embedding_scale", "output_multiplier", "final_logit_softcapping"}


def vocabulary_maps(ids: np.ndarray | None, vocab: int) -> Arrays:
    """The tensors that map a reduced head, which scores only the tokens `ids`, to the target's vocabulary."""
    if ids is None:
        return {}
    return {"d2t": ids.astype(np.int64) - np.arange(len(ids)), "t2d": np.isin(np.arange(vocab), ids)}


def borrowed_tensors(
    config: DrafterConfig, ids: np.ndarray | None, files: Checkpoint, target: Target
) -> Tensors:
    """The target's tensors that speculators writes into a drafter's file."""
    stepwise, tensors = config.block_drafts is None, {}
    if stepwise:
        tensors[EMBEDDING] = files.tensors[next(iter(tensor_shapes(target.tables.embedding)))]
    if ids is not None:
        tensors[HEAD] = TensorInfo.of(read_table(files, target.tables.head, ids))
    elif stepwise:
        tensors[HEAD] = files.tensors[next(iter(tensor_shapes(target.tables.head)))]
    return tensors


def _layers(config: DrafterConfig) -> dict[str, Any]:
    """The shape of the drafter's layers, as transformers spells it."""
    body, window = config.body, max(mask.window or 0 for mask in config.masks) or None
    unused = {"original_max_position_embeddings"} if body.rope.rope_type == "default" else None
    return body.model_dump(exclude={"rope"}) | {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "hidden_act": "silu",
        "num_key_value_heads": body.kv_heads,
        "head_dim": body.head_size,
        "tie_word_embeddings": False,
        "rope_parameters": body.rope.model_dump(exclude_defaults=True, exclude=unused),
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "layer_types": ["sliding_attention" if mask.window else "full_attention" for mask in config.masks],
    }


def speculators_keys(
    kind: type[DrafterConfig], num_drafts: int, target_name: str | None, target_architectures: list[str]
) -> dict[str, Any]:
    """The keys by which speculators' layout names the method, its N and its target."""
    return {
        "architectures": [kind.architecture],
        "speculators_model_type": kind.method,
        "speculators_config": {
            "algorithm": kind.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": num_drafts}],
            "verifier": {"name_or_path": target_name, "architectures": target_architectures},
        },
    }


def _speculators_config(config: DrafterConfig) -> dict[str, Any]:
    num_drafts = config.speculative_tokens or config.block_drafts or 3
    # vLLM applies this key to the layers without a window too.
    causality = {"sliding_window_non_causal": not any(mask.causal for mask in config.masks)}
    return {
        **speculators_keys(type(config), num_drafts, config.target_name, []),
        "draft_vocab_size": config.head_rows,
        "target_hidden_size": config.target_hidden_size,
        config.taps_key: config.taps,
        **config.own_keys(),
        **(causality if config.block_drafts else {}),
        "transformer_layer_config": _layers(config),
    }


def _zlab_config(config: DrafterConfig, target: Target) -> dict[str, Any]:
    raw = config.zlab_keys() | _layers(config)
    raw |= {reading.FORMAT_KEY: reading.FORMAT_VERSION, "num_target_layers": target.config.num_hidden_layers}
    implied = {"output_multiplier": 1.0} | reading.target_conventions(target)
    scales = config.model_dump(include=_ZLAB_KEYS)
    raw["dflash_config"] |= {key: value for key, value in scales.items() if value != implied[key]}
    if any(mask.causal != (mask.window is not None) for mask in config.masks):
        raw["is_causal"] = config.masks[0].causal
    return raw


def _meaning(config: DrafterConfig, target: Target) -> dict[str, Any]:
    """Everything besides the weights that decides a drafter's drafts, keyed by words for an error message."""
    shared = config.model_dump(include={*_ZLAB_KEYS, "logit_scale", "masks", "qk_norm"})
    reads_last = target.config.num_hidden_layers in (config.taps or ())
    return (shared | config.own_keys()) | {
        "draft_vocab_size": config.head_rows,
        "target_hidden_size": config.tap_width,
        "latent attention": isinstance(config.body, LatentConfig),
        "the last layer's tap, which only Z-Lab's layout takes after the final norm": reads_last
        and config.follows_transformers,
    }


def config_in(layout: str, config: DrafterConfig, target: Target) -> dict[str, Any]:
    """The config.json for `layout`. A drafter that would be read back with another meaning is refused."""
    raw = _zlab_config(config, target) if layout == "zlab" else _speculators_config(config)
    publisher, raw = LAYOUTS[layout], json.loads(json.dumps(raw))
    read_back = config.parse(publisher, raw).with_conventions_of(target)
    ours, theirs = _meaning(config, target), _meaning(read_back, target)
    if lost := [key for key in ours if ours[key] != theirs[key]]:
        raise InputError(
            f"The {publisher} layout cannot express this drafter's {'; '.join(lost)}. Keep it in its own "
            "layout."
        )
    return raw


def _completed(raw: dict[str, Any], config: DrafterConfig) -> dict[str, Any]:
    """Add the keys that vLLM needs to a config that an earlier specjax wrote without them."""
    if "transformer_layer_config" not in raw:
        return {"hidden_act": "silu"} | raw
    if "hidden_act" in (layers := raw["transformer_layer_config"]):
        return raw
    raw = raw | {"transformer_layer_config": layers | {"hidden_act": "silu"}}
    return raw if any(mask.causal for mask in config.masks) else raw | {"sliding_window_non_causal": True}


def in_layout(
    checkpoint: Checkpoint, config: DrafterConfig, layout: str, target_name: str | None
) -> tuple[dict[str, Any], Tensors]:
    """A drafter's config.json and tensors in `layout`, including the target's tensors that it calls for."""
    name, publisher = checkpoint.name, LAYOUTS[layout]
    if not (target_name := target_name or config.target_name):
        raise InputError(f"{name} does not name its target. Give --target.")
    files = Checkpoint.open(target_name)
    target = build_model(files, reading.SHAPES_ONLY)
    config = config.fit_to(name, target).model_copy(update={"target_name": config.target_name or target_name})
    stays = reading.publisher_of(checkpoint.config) == publisher
    raw = _completed(checkpoint.config, config) if stays else config_in(layout, config, target)
    if not stays and checkpoint.optional_file(MASK_FILE):
        raise InputError(
            f"The {publisher} layout cannot express a mask_embedding.pt. Keep {name} in its own layout."
        )

    config.warn_if_vllm_cannot_run(name)
    # These layouts are written unquantised, so they have no place for an FP8 cache's scales.
    tensors = {key: x for key, x in reading.drafter_tensors(checkpoint).items() if not is_cache_scale(key)}
    ids = reading.reduced_vocabulary(name, config, tensors)
    if layout == "speculators":
        maps = {key: TensorInfo.of(x) for key, x in vocabulary_maps(ids, config.body.vocab_size).items()}
        borrowed = borrowed_tensors(config, ids, files, target) if {EMBEDDING, HEAD} - tensors.keys() else {}
        tensors = borrowed | maps | tensors
    elif not stays:
        for key, table in zip((EMBEDDING, HEAD), target.tables, strict=True):
            if key in tensors and not np.array_equal(tensors.pop(key).read(), read_table(files, table)):
                raise InputError(
                    f"Z-Lab's layout cannot express a {key} of its own. Use the speculators layout."
                )
        tensors = {key: x for key, x in tensors.items() if not key.startswith(("d2t", "t2d", "verifier_"))}
    return {key: value for key, value in raw.items() if key != "quantization_config"}, tensors


def write_drafter(folder: Path, raw: dict[str, Any], tensors: Arrays, card: str) -> None:
    """Write a drafter and its model card. The config comes last, so a folder with a config is complete."""
    contiguous = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    with writing(folder / "model.safetensors") as path:
        safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
    with writing(folder / "README.md") as path:
        path.write_text(card, encoding="utf-8")
    with writing(folder / "config.json") as path:
        path.write_text(json.dumps(raw, indent=2) + "\n", encoding="utf-8")


def check_unused(folder: Path) -> None:
    """Refuse a folder in which `write_drafter` would overwrite something."""
    names = "config.json", "model.safetensors", "README.md"
    if folder.is_file() or any((folder / name).exists() for name in names):
        raise InputError(
            f"Writing to {folder} would overwrite what is there. Choose another folder, or empty it."
        )
