"""Tiny, fully random checkpoints of each family, as transformers saves them and as they were released."""

import json
import re

import numpy as np
import safetensors.torch
import tiny
import torch
import transformers

SIZES = {
    "vocab_size": tiny.VOCAB + 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_ROPE = {"rope_type": "default", "rope_theta": 1e3}
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 32}
_MROPE = {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN35 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": _ROPE | _MROPE,
}
GEMMA = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 12,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_KIMI = LATENT | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.827,
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
}
# With few heads, ReLU would often leave several scores at 0, and transformers breaks ties in no fixed way.
_INDEXED = _KIMI | {"index_topk": 20, "index_n_heads": 24, "index_head_dim": 32}
FAMILIES = {  # The text model's type, its wrapper's, and its settings.
    "qwen2": (
        "qwen2",
        None,
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1, "rope_parameters": _YARN},
    ),
    "mistral": ("mistral", None, {"head_dim": 32, "sliding_window": 20, "rope_parameters": _ROPE}),
    "qwen3-moe": (
        "qwen3_moe",
        None,
        _EXPERTS | {"head_dim": 32, "mlp_only_layers": [0], "rope_parameters": _ROPE},
    ),
    "qwen3.5": ("qwen3_5_text", "qwen3_5", _QWEN35 | {"rope_parameters": _YARN | _MROPE}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        "qwen3_5_moe",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 40},
    ),
    "gemma4-moe": (
        "gemma4_text",
        "gemma4",
        GEMMA
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}
        | {"final_logit_softcapping": 3.0},
    ),
    "gemma4-small": (
        "gemma4_text",
        "gemma4",
        GEMMA
        | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *GEMMA["layer_types"] * 2]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": False}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": SIZES["vocab_size"]},
    ),
    "gpt-oss": (
        "gpt_oss",
        None,
        {"head_dim": 16, "sliding_window": 12, "num_local_experts": 8, "num_experts_per_tok": 2}
        # With this width, the experts' down projections are square, as they are in the releases.
        | {"intermediate_size": 64, "swiglu_limit": 1.0, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "kimi": ("deepseek_v3", "kimi_k25", _KIMI),
    "deepseek": (
        "deepseek_v3",
        None,
        _KIMI
        | {
            "q_lora_rank": None,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "n_shared_experts": 2,
        }
        | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "deepseek-v3.2": (
        "deepseek_v32",
        None,
        _INDEXED | {"rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.7}},
    ),
    "glm": (
        "glm_moe_dsa",
        None,
        _INDEXED
        | {"kv_lora_rank": 128, "qk_nope_head_dim": 48, "v_head_dim": 16, "rope_parameters": _ROPE}
        | {"index_topk_pattern": "FS", "mlp_layer_types": ["sparse", "dense"]},
    ),
    "minimax": (
        "minimax_m3_vl_text",
        "minimax_m3_vl",
        {"head_dim": 16, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}, "rotary_dim": 8}
        | {"intermediate_size": 48, "dense_intermediate_size": 96, "shared_intermediate_size": 40}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
        | {"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]}
        | {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 16, "index_topk_blocks": 2},
    ),
}


def randomise(module, seed=0):
    """The default weights would hide a missing norm or scale, routing, clamps, and a broken rollback."""
    rng = np.random.default_rng(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith("A_log"):
            values = rng.uniform(-3, 0, tensor.shape)
        elif name.endswith("sinks"):
            values = rng.uniform(-1, 4, tensor.shape)
        elif not tensor.is_floating_point():
            values = rng.permutation(len(tensor))
        elif tensor.ndim == 1:
            values = tensor.numpy() + 0.2 * rng.normal(size=tensor.shape)
        else:  # A tied model with a large embedding would repeat one token for ever.
            spread = (
                0.04
                if re.search("embed_tokens|lm_head", name) and module.config.tie_word_embeddings
                else None
            )
            values = rng.normal(size=tensor.shape) * (spread or tensor.shape[-1] ** -0.5)
        tensor.copy_(torch.tensor(values))
    return module.requires_grad_(False).eval()


def build(name, **changes):
    kind, _, settings = FAMILIES[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | settings | changes)))
    return randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(
        {name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def _released_config(name):
    """With the older keys."""
    kind, wrapper, settings = FAMILIES[name]
    text = SIZES | settings | {"model_type": "kimi_k2" if name == "kimi" else kind}
    if "qwen3.5" not in name and (rope := dict(text.pop("rope_parameters", {}))):
        text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        text["rope_scaling"] = rope | {"type": "yarn"} if rope.pop("rope_type") == "yarn" else None
    if name == "minimax":
        keys = {
            "num_index_heads": "n_heads",
            "index_dim": "head_dim",
            "block_size": "block_size",
            "topk_blocks": "topk_blocks",
        }
        sparse = {f"sparse_{old}": text.pop(f"index_{new}") for old, new in keys.items()}
        del text["layer_types"], text["mlp_layer_types"]
        text |= {
            "sparse_attention_config": sparse | {"sparse_attention_freq": [0, 1]},
            "moe_layer_freq": [0, 1],
        }
        text |= {"hidden_act": "swigluoai"}
    return {"model_type": wrapper, "text_config": text} if wrapper else text


def one_by_one(tensors, names=("gate_proj", "up_proj", "down_proj")):
    """Fused experts as a tensor for each."""
    result = {}
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", key):
            kinds = names[:2] if match[2] == "gate_up" else names[2:]
            for expert, matrix in enumerate(tensor):
                result |= {
                    f"{match[1]}.{expert}.{kind}.weight": x
                    for kind, x in zip(kinds, matrix.chunk(len(kinds)), strict=True)
                }
        else:
            result[key] = tensor
    return result


def save_release(name, model, folder, extra=None):
    config, tensors = _released_config(name), dict(model.state_dict())
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if name == "minimax":
        tensors = {
            key.replace("indexer.", "index_")
            .replace("1.mlp.", "1.block_sparse_moe.")
            .replace("gate.e_score", "e_score"): x
            for key, x in one_by_one(tensors, ("w1", "w3", "w2")).items()
        }
        for key in [key for key in tensors if "gate_up" in key]:
            tensors[key.replace("gate_up", "gate")], tensors[key.replace("gate_up", "up")] = tensors.pop(
                key
            ).chunk(2)
    if name in ("qwen3-moe", "kimi", "deepseek", "deepseek-v3.2", "glm"):
        tensors = one_by_one(tensors)
    if name in ("kimi", "minimax"):
        tensors = {f"language_model.{key}": x for key, x in tensors.items()} | {
            "vision_tower.bias": torch.ones(2)
        }
    elif "text_config" in config:
        tensors = {
            key.replace("model.", "model.language_model.", 1) if key.startswith("model.") else key: x
            for key, x in tensors.items()
        }
        tensors["model.visual.bias" if "qwen" in name else "model.audio_tower.bias"] = torch.ones(2)
    return save(folder, config, tensors | (extra or {}))
