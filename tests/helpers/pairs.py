"""The 21 target and drafter pairs of vLLM's published results on AMD GPUs, as configs at full size.

None of the released files was opened. Sizes come from public descriptions, and `guess` marks the rest.
"""

import json


def guess(value):
    return value


def _sizes(layers, width, heads, kv_heads, dim, mlp, vocab):
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    return attention | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "vocab_size": vocab,
    }


def _qwen35(layers, width, heads, kv_heads, value_heads, mlp, experts=0):
    text = _sizes(layers, width, heads, kv_heads, 256, mlp, 248320) | {
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": guess(262144),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }
    if experts:
        text |= {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": mlp}
        text["shared_expert_intermediate_size"] = text.pop("intermediate_size")
    return {"model_type": "qwen3_5_moe" if experts else "qwen3_5", "text_config": text}


def _gemma(layers, width, heads, kv_heads, global_heads, mlp, **more):
    text = _sizes(layers, width, heads, kv_heads, 256, mlp, 262144) | {
        "global_head_dim": 512,
        "num_global_key_value_heads": global_heads,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": guess(262144),
    }
    return {"model_type": "gemma4", "text_config": text | more}


_KIMI = _sizes(61, 7168, 64, 64, None, guess(18432), 163840) | {
    "model_type": "kimi_k2",
    "n_routed_experts": 384,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.827,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "num_nextn_predict_layers": 0,
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 64,
        "mscale": 1,
        "mscale_all_dim": 1,
        "original_max_position_embeddings": guess(4096),
    },
    "max_position_embeddings": guess(262144),
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}}
    },
    "ignore": guess(
        ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
    ),
}
_M3 = _sizes(60, 6144, 64, 4, 128, 3072, 200064) | {
    "num_local_experts": 128,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 1048576,
    "moe_layer_freq": [0] * 3 + [1] * 57,
    "sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 57},
}
TARGETS = {  # The config, and the published tensor-parallel size.
    "gemma-4-26B-A4B": (
        _gemma(
            30,
            2816,
            16,
            8,
            2,
            2112,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
        2,
    ),
    "gemma-4-31B": (_gemma(60, 5376, 32, 16, 4, 21504), 2),
    "Qwen3-8B": (_sizes(36, 4096, 32, 8, 128, 12288, 151936) | {"model_type": "qwen3", "rope_theta": 1e6}, 1),
    "Qwen3.5-27B": (_qwen35(64, 5120, 24, 4, 48, 17408), 2),
    "Qwen3.5-122B-A10B": (_qwen35(48, 3072, 32, 2, 64, 1024, 256), 4),
    "Qwen3.6-27B": (_qwen35(64, 5120, 24, 4, 48, 17408), 2),
    "Qwen3.6-35B-A3B": (_qwen35(40, 2048, 16, 2, 32, 512, 256), 2),
    "Kimi-K2.5": ({"model_type": "kimi_k25", "text_config": _KIMI | {"quantization_config": _INT4}}, 4),
    "MiniMax-M3": (
        {"model_type": "minimax_m3_vl", "text_config": _M3, "quantization_config": {"quant_method": "mxfp8"}},
        8,
    ),
}
_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
_V3 = {
    "model_type": "deepseek_v3",
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "vocab_size": 129280,
}
_V3 |= {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_nextn_predict_layers": 1}
_V32 = {"model_type": "deepseek_v32", "first_k_dense_replace": 3, "max_position_embeddings": 163840}
_V32 |= {"rope_scaling": _KIMI["rope_scaling"] | {"factor": 40}, "routed_scaling_factor": 2.5}
_GLM = _sizes(78, 6144, 64, 64, None, 12288, 154880)
_GLM |= {"model_type": "glm_moe_dsa", "n_routed_experts": 256, "num_nextn_predict_layers": 1}
_SHARED_INDEXERS = {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_share_for_mtp_iteration": True}
_SHARED_INDEXERS |= {"max_position_embeddings": 1048576}
_MOE = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
OTHER_TARGETS = {  # Of the families that no published pair has.
    "Llama-3.1-8B": (_sizes(32, 4096, 32, 8, 128, 14336, 128256) | {"model_type": "llama"}, 1),
    "Qwen3-30B-A3B": (_sizes(48, 2048, 32, 4, 128, 6144, 151936) | _MOE | _FP8, 1),
    "DeepSeek-V3": (_KIMI | _V3 | _FP8, 8),
    "DeepSeek-V3.2": (_KIMI | _V3 | _V32 | _FP8, 8),
    "GLM-5": (_GLM | _FP8, 8),
    "GLM-5.2": (_GLM | _SHARED_INDEXERS | _FP8, 8),
}
_LONG = {"rope_theta": 1e6, "max_position_embeddings": 32768}
_QWEN2 = _LONG | {"model_type": "qwen2"}
_MISTRAL = _LONG | {"model_type": "mistral", "sliding_window": None}
_QWEN38_MOE = _qwen35(92, 8192, 64, 4, 128, 2048, 512)["text_config"] | {"num_experts_per_tok": 10}
OTHER_TARGETS |= {
    "Qwen2.5-7B": (_sizes(28, 3584, 28, 4, None, 18944, 152064) | _QWEN2, 1),
    "Mistral-7B-v0.1": (_sizes(32, 4096, 32, 8, None, 14336, 32000) | _MISTRAL | {"sliding_window": 4096}, 1),
    "Mistral-7B-v0.3": (_sizes(32, 4096, 32, 8, None, 14336, 32768) | _MISTRAL, 1),
    "Qwen3.8-27B": (_qwen35(64, 5120, 24, 4, 48, 17408), 1),
    "Qwen3.8-2.4T-A95B": (_QWEN38_MOE | {"model_type": "qwen3_5_moe_text"}, 8),
}
_GPT_OSS_YARN = {
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
_GPT_OSS = _GPT_OSS_YARN | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
OTHER_TARGETS |= {
    f"gpt-oss-{size}": (
        _sizes(layers, 2880, 64, 8, 64, 2880, 201088) | _GPT_OSS | {"num_local_experts": experts},
        1,
    )
    for size, layers, experts in (("20b", 24, 32), ("120b", 36, 128))
}
METHODS = {
    "gemma-4-26B-A4B": ["assistant", "eagle3", "dflash"],
    "gemma-4-31B": ["assistant", "eagle3", "dflash", "dspark"],
    "Qwen3-8B": ["eagle3", "dflash", "dspark"],
    **{name: ["mtp", "dflash"] for name in TARGETS if name.startswith("Qwen3.")},
    "Kimi-K2.5": ["eagle3", "dflash"],
    "MiniMax-M3": ["eagle3"],
}
PAIRS = [(name, method) for name, methods in METHODS.items() for method in methods]


def _shortened(target, layers):
    """With each kind of layer that it has, if `layers` is 4 or more."""
    text = target.get("text_config", target) | {"num_hidden_layers": layers}
    if "moe_layer_freq" in text:
        kinds = [0] + [1] * (layers - 1)
        text |= {"moe_layer_freq": kinds, "sparse_attention_config": {"sparse_attention_freq": kinds}}
    return target | {"text_config": text} if "text_config" in target else text


def _gpt_oss_drafter(layers, method):
    """Z-Lab's DFlash, or an EAGLE-3 like NVIDIA's third, which borrows the target's whole head."""
    if method == "eagle3":
        own = {
            "eagle_aux_hidden_state_layer_ids": [layers * n // 6 for n in (4, 5, 6)],
            "norm_before_fc": True,
        }
        body = _sizes(1, 2880, *guess((64, 8, 64, 16384)), 201088) | _GPT_OSS_YARN
        return body | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": own}
    own = {"mask_token_id": 200000, "target_layer_ids": sorted({1 + i * (layers - 4) // 4 for i in range(5)})}
    body = (
        _sizes(8, 2880, 64, 8, 64, 7680, 201088)
        | _GPT_OSS_YARN
        | {"model_type": "qwen3", "attention_bias": True}
    )
    return body | {
        "architectures": ["DFlashDraftModel"],
        "block_size": 10 if layers == 36 else 8,
        "dflash_config": own,
    }


def _drafter(name, target, method):
    text = target.get("text_config", target)
    width, layers, vocab = (text[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size"))
    if name.startswith("gpt-oss"):
        return _gpt_oss_drafter(layers, method)
    if method == "assistant":
        own = {
            "hidden_size": 1024,
            "intermediate_size": 8192,
            "num_hidden_layers": 4,
            "enable_moe_block": False,
        }
        return {"model_type": "gemma4_assistant", "backbone_hidden_size": width, "text_config": text | own}
    if (name, method) == ("Qwen2.5-7B", "draft_model"):  # Qwen2.5-0.5B, which has fewer padding rows.
        return (
            _sizes(min(layers, 24), 896, 14, 2, None, 4864, 151936) | _QWEN2 | {"tie_word_embeddings": True}
        )
    if method == "draft_model":  # Qwen3-0.6B's width.
        return _sizes(layers, 1024, 16, 8, 128, 3072, vocab) | {"model_type": "qwen3"}
    if (name, method) == ("Kimi-K2.5", "eagle3"):
        return _KIMI | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "num_hidden_layers": 1}
    body = _sizes(guess(1 if method == "eagle3" else 5), width, *guess((32, 8, 128, 3 * width)), vocab)
    if method == "eagle3":
        return body | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": guess(32000)}
    block = {
        "mask_token_id": guess(vocab - 1),
        "target_layer_ids": guess(sorted({1 + i * (layers - 4) // 4 for i in range(5)})),
    }
    body["model_type"] = "qwen3"
    if method == "dflash2":  # These are the values of z-lab/Qwen3.8-27B-DFlash2.
        block |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
        body |= {"intermediate_size": 17408, "sliding_window": 2048, "layer_types": ["sliding_attention"] * 5}
        own = {"architectures": ["DFlash2DraftModel"], "is_causal": False}
        return body | own | {"dflash_config": block | {"block_size": 8}}
    if method == "dflash":
        return body | {"architectures": ["DFlashDraftModel"], "block_size": guess(16), "dflash_config": block}
    heads = guess({"markov_rank": 256, "enable_confidence_head": True, "block_size": 7})
    return body | block | heads | {"architectures": ["Qwen3DSparkModel"]}


def write(folder, name, method, layers=None):
    """The settings of an engine for a pair. `layers` shortens the target."""
    target, size = (TARGETS | OTHER_TARGETS)[name]
    target = _shortened(target, layers) if layers else target
    no_model = method in ("mtp", "ngram", "suffix")
    configs = {"target": target} | ({} if no_model else {"drafter": _drafter(name, target, method)})
    for role, config in configs.items():
        (folder / role).mkdir(parents=True)
        (folder / role / "config.json").write_text(json.dumps(config))
    drafter = {"method": method} if no_model else {"model": str(folder / "drafter")}
    return {
        "model": str(folder / "target"),
        "speculative_config": drafter | {"num_speculative_tokens": 7},
        "tensor_parallel_size": size,
    }
