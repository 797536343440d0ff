"""Tiny drafters in each publisher's layout, and what the publishers' own code makes of them.

oracles/record.py stores each config, its tensors' shapes and its logits. The weights follow from the names.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
import tiny

from specjax.checkpoint import Checkpoint
from specjax.drafters import detect_method

FOLDER = Path(__file__).parents[1] / "oracles"
LAYERS = 8  # Of the target.
TEXT, ANCHORS, NUM_DRAFTS = tiny.random_tokens(48), (3, 37), 4
PROMPT, REPLY_LENGTH = TEXT[:9], 40
DRAFT_VOCAB = 100
DRAFT_IDS = np.sort(np.random.default_rng(0).permutation(tiny.VOCAB)[:DRAFT_VOCAB])


def cases():
    return json.loads((FOLDER / "cases.json").read_text())


def recorded(key):
    with np.load(FOLDER / "outputs.npz") as file:
        return file.get(key)


def save_target(folder):
    return tiny.save_model(folder, num_hidden_layers=LAYERS)


def save_guessable_target(folder):
    """It mostly writes one of two tokens, so that even a random drafter is often right."""
    path = save_target(folder) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["lm_head.weight"][10:12] = [[30], [-30]] * tensors["lm_head.weight"][23]
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    return folder


def weight(name, shape):
    if name == "d2t":
        return DRAFT_IDS - np.arange(DRAFT_VOCAB)
    if name == "t2d":
        return np.isin(np.arange(tiny.VOCAB), DRAFT_IDS)
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    if "codebook" in name:  # With smaller values the selector would seldom change a draft.
        return values.astype(np.float32)
    return (0.2 * values + ("norm" in name) if len(shape) == 1 else values / shape[1] ** 0.5).astype(
        np.float32
    )


def tensors_of(case):
    return {name: weight(name, shape) for name, shape in cases()[case]["tensors"].items()}


def save(case, folder, tensors=None, **changes):
    """A change to a nested object is merged into it."""
    config = cases()[case]["config"]
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(
        tensors_of(case) if tensors is None else tensors, folder / "model.safetensors"
    )
    return folder


def read_config(folder):
    checkpoint = Checkpoint.open(str(folder))
    return detect_method(checkpoint).config_class.parse(checkpoint.name, checkpoint.config)


def assert_whole(config):
    """vLLM builds a drafter's layers from these keys, and has no defaults for them."""
    layers = config.get("transformer_layer_config", config)
    sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    others = "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "model_type"
    assert [key for key in (*sizes, *others) if not layers.get(key)] == []
    assert layers.get("hidden_act") == "silu" and layers["rope_parameters"]["rope_theta"]
    if (
        config.get("speculators_model_type") in ("dflash", "dflash2", "dspark")
        and not layers["sliding_window"]
    ):
        assert config["sliding_window_non_causal"]  # Or vLLM would make the block causal.
