"""Configs with the shapes of Qwen3-8B and its published drafters, to be run with random weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

QWEN3_8B = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
# The sizes for a CPU.
SMALL = QWEN3_8B | {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 16,
    "vocab_size": 1001,
}
NUM_DRAFTS = 7


def write_configs(folder: Path, sizes: dict[str, int]) -> tuple[Path, dict[str, dict[str, Any]]]:
    """Write the configs, and return the target's folder and a `speculative_config` for each method."""
    body = {"model_type": "qwen3", "rope_theta": 1e6, "max_position_embeddings": 40960, **sizes}
    layers, vocab = sizes["num_hidden_layers"], sizes["vocab_size"]
    taps = list(range(1, layers - 1, max(layers // 4 - 1, 1)))
    block = body | {"num_hidden_layers": len(taps), "mask_token_id": vocab - 1, "target_layer_ids": taps}
    heads = {
        "markov_rank": sizes["hidden_size"] // 16,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    selector = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": sizes["hidden_size"] // 16,
        "selector_top_k": 16,
    }
    configs = {
        "target": body,
        "eagle3": {  # This is Red Hat's layout.
            "speculators_model_type": "eagle3",
            "draft_vocab_size": min(32000, vocab // 2),
            "transformer_layer_config": body | {"model_type": "llama", "num_hidden_layers": 1},
        },
        # This is Z-Lab's layout.
        "dflash": block | {"architectures": ["DFlashDraftModel"], "block_size": 16},
        "dflash2": block | selector | {"architectures": ["DFlash2DraftModel"], "block_size": NUM_DRAFTS + 1},
        # This is DeepSeek's layout.
        "dspark": block | heads | {"architectures": ["Qwen3DSparkModel"], "block_size": NUM_DRAFTS},
        "draft_model": body  # At full size, this is Qwen3-0.6B.
        | {name: sizes[name] // 4 for name in ("hidden_size", "intermediate_size")}
        | {"num_hidden_layers": layers * 7 // 9, "num_attention_heads": 16, "tie_word_embeddings": True},
    }
    for name, config in configs.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    drafters: dict[str, dict[str, Any]] = {
        name: {"model": str(folder / name)} for name in configs if name != "target"
    }
    drafters["ngram"] = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return folder / "target", {
        name: {**given, "num_speculative_tokens": NUM_DRAFTS} for name, given in drafters.items()
    }
