"""The scales of an FP8 KV cache, against the cache quantisation of compressed-tensors."""

import json

import families
import numpy as np
import own_drafters
import passes
import pytest
import safetensors.torch
import tiny
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config

from specjax import CheckpointError
from specjax.bench.drafts import draft_logits
from specjax.config import EngineConfig
from specjax.engine import load_model

LAYER = "model.layers.0.self_attn."
FP8 = {"kv_cache_dtype": "fp8"}


def quantise_cache(model, keys, values, strategy="attn_head"):
    """Give each KV head its own scales for keys and values of these sizes, and return the tensors."""
    tensors, rng = dict(model.state_dict()), torch.Generator().manual_seed(0)
    scheme = QuantizationArgs(num_bits=8, type="float", strategy=strategy)
    apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=scheme))
    for name, scale in model.state_dict().items():
        if size := {"k_scale": keys, "v_scale": values}.get(name.rpartition(".")[2]):
            tensors[name] = scale.copy_(size * (1 + torch.rand(scale.shape, generator=rng)) / 64)
    return tensors


def error(folder, expected):
    """The mean, since a value at the edge between two codes may round either way."""
    ours = passes.run(folder, **FP8)
    return np.abs(ours[:, : expected.shape[1]] - expected[: len(ours)]).mean()


@pytest.mark.parametrize("name", ["qwen3-moe", "minimax"])
def test_keys_that_would_clip_and_values_that_would_vanish(name, tmp_path):
    """MiniMax's indexer chooses every block here, so that the rounding of its own keys changes nothing."""
    model, large = families.build(name, **({"index_topk_blocks": 8} if name == "minimax" else {})), 2.0**12
    if name == "minimax":  # The cache of compressed-tensors has no room for an indexer's keys.
        indexer = model.model.layers[1].self_attn.indexer
        indexer.register_forward_pre_hook(lambda _, args: (*args[:3], None))
    for attention in (layer.self_attn for layer in model.model.layers):
        centre = int(name == "minimax")  # Its norms store their weights less 1.
        attention.k_norm.weight.add_(centre).mul_(large).sub_(centre)
        attention.q_norm.weight.add_(centre).div_(large).sub_(centre)
        attention.v_proj.weight.div_(large)
        attention.o_proj.weight.mul_(large)
    config, plain = model.config.to_dict(), dict(model.state_dict())
    tensors = quantise_cache(model, large, 1 / large)
    expected = tiny.logits_of(model, passes.TEXT)
    assert error(families.save(tmp_path / "scaled", config, tensors), expected) < 2e-3
    assert error(families.save(tmp_path / "plain", config, plain), expected) > 0.2


def test_a_latent_that_would_clip(tmp_path):
    model, large = families.build("kimi"), 2.0**10
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.kv_a_layernorm.weight.mul_(large)
        attention.kv_b_proj.weight.div_(large)
    config, plain = model.config.to_dict(), dict(model.state_dict())
    tensors = quantise_cache(model, large, large, "tensor")
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.v_scale.data.copy_(attention.k_scale)
    expected = tiny.logits_of(model, passes.TEXT)
    assert error(families.save(tmp_path / "scaled", config, tensors), expected) < 2e-3
    assert error(families.save(tmp_path / "plain", config, plain), expected) > 0.05


def test_gemmas_layers_and_assistant_use_the_scales_of_the_cache_that_they_read(tmp_path):
    """A power of two changes no rounding, so any scale that a reader missed would show."""
    target, *_ = own_drafters.with_assistant("gemma4-small", tmp_path, False)
    spec = {"model": tmp_path / "assistant", "num_speculative_tokens": 2}

    def drafts():
        loaded = load_model(EngineConfig(model=target, speculative_config=spec, dtype="float32", **FP8))
        return draft_logits(loaded, own_drafters.TEXT, own_drafters.ANCHORS)[0]

    def save(*sizes):
        layers = (f"model.language_model.layers.{index}.self_attn." for index in range(3))
        scales = {f"{layer}kv_scale": torch.tensor(size) for layer, size in zip(layers, sizes, strict=True)}
        resave(target, target, scales)

    save(2**-5, 2**-5, 2**-5)
    expected = drafts()
    save(2**-6, 2**-4, 2**-6)
    np.testing.assert_allclose(drafts(), expected, atol=0.02)
    save(2**-5, 2**-5, 2**-12)  # This one clips.
    assert np.abs(drafts() - expected).max() > 0.1


def resave(source, folder, extra):
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    return families.save(folder, json.loads((source / "config.json").read_text()), tensors | extra)


def scales_of(folder, **settings):
    """Those of the first two layers."""
    layers = load_model(EngineConfig(model=folder, **settings)).models.target.layers
    return [layer.mixer.head_layout.cache_scales for layer in layers][:2]


@pytest.mark.parametrize(
    ("given", "keys", "values"),
    [
        *(
            ({spelling.format(*"kk"): 2.0, spelling.format(*"vv"): [3.0]}, 2, 3)
            for spelling in (
                "{}_scale",
                "attn.{}_scale",
                "{}_proj.{}_scale",
                "qkv_proj.{}_scale",
                "qkqkv_proj.{}_scale",
                "{}_proj.output_scale",
                "{}_cache.scale",
            )
        ),
        ({"kv_scale": 2.0, "q_scale": 5.0, "q.scale": 5.0, "attn.prob_scale": 5.0}, 2, 2),
        ({"v_scale": 3.0, "q_proj.output_scale": 5.0, "prob_output_scale": 5.0}, 3, 3),
    ],
    ids=str,
)
def test_every_spelling_is_read(target, tmp_path, given, keys, values):
    resave(
        target, tmp_path, {LAYER + name: torch.tensor(x, dtype=torch.bfloat16) for name, x in given.items()}
    )
    first, second = scales_of(tmp_path, **FP8)
    assert (first[0] == keys).all() and (first[1] == values).all() and (second == 1).all()


def test_scales_survive_a_conversion_and_only_an_fp8_cache_uses_them(target, run, tmp_path):
    scales = torch.tensor([[0.0123, 0.456], [7.89, 0.001]])
    extra = {f"{LAYER}{kind}_scale": row[:, None, None] for kind, row in zip("kv", scales, strict=True)}
    run(
        "convert",
        resave(target, tmp_path / "source", extra),
        tmp_path / "out",
        "-q",
        "int8",
        "--dtype",
        "bf16",
    )
    np.testing.assert_array_equal(scales_of(tmp_path / "out", **FP8)[0], scales)
    assert scales_of(tmp_path / "out") == [None, None]


@pytest.mark.parametrize("scale", [0.0, float("nan"), [1.0, 1.0, 1.0]])
def test_a_useless_scale_is_refused_by_name(target, tmp_path, scale):
    resave(target, tmp_path, {f"{LAYER}k_scale": torch.tensor(scale)})
    with pytest.raises(CheckpointError, match=f"{LAYER}k_scale of .* Remove kv_cache_dtype"):
        scales_of(tmp_path, **FP8)
    assert scales_of(tmp_path) == [None, None]
