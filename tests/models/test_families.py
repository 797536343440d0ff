"""Each family against transformers, through chunked prefill, verify and decode."""

import functools

import families
import jax
import numpy as np
import pretend
import pytest
import torch
from passes import NUM_DRAFTS, TEXT, WIDTH, one_pass, run

import specjax
from specjax import CheckpointError, InputError
from specjax.config import EngineConfig
from specjax.engine import load_model
from specjax.layers.cache import Cache


def expected(model, length):
    output = model(torch.tensor([TEXT[:length]]), output_hidden_states=True, use_cache=False)
    return torch.cat([output.logits, *output.hidden_states[:2]], dim=2)[0]


@pytest.mark.parametrize("name", families.FAMILIES)
def test_both_layouts_and_spellings_match_transformers(name, tmp_path):
    model = families.build(name)
    model.save_pretrained(tmp_path / "saved")
    for folder in (tmp_path / "saved", families.save_release(name, model, tmp_path / "released")):
        ours = run(folder)
        np.testing.assert_allclose(ours, expected(model, len(ours)), atol=1e-4)


@pytest.mark.rocm
@pytest.mark.parametrize("name", ["qwen3.5-moe", "kimi", "minimax", "gpt-oss"])
def test_on_the_pallas_kernels(name, tmp_path, monkeypatch):
    model, ops = families.build(name), pretend.use(monkeypatch, pretend.pallas())
    ours = run(families.save_release(name, model, tmp_path))
    np.testing.assert_allclose(ours, expected(model, len(ours)), atol=1e-4)
    assert not ops.dropped


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_minimaxs_router_tells_apart_what_bfloat16_would_not(tmp_path, quantization):
    """Every expert's row rounds to the same one, so only the bits that bfloat16 lacks choose among them."""
    model = families.build("minimax")
    gate = model.model.layers[1].mlp.gate
    gate.e_score_correction_bias.zero_()
    row, fine = gate.weight[0].bfloat16().float(), gate.weight.sign() * 2.0**-11
    results = []
    for sign in (1, -1):
        gate.weight.copy_(row * (1 + sign * fine))
        assert (gate.weight.bfloat16() == row).all()
        folder = families.save_release("minimax", model, tmp_path)
        loaded = load_model(EngineConfig(model=folder, dtype="bfloat16", quantization=quantization))
        ops, target = loaded.layout.ops, loaded.models.target
        cache = jax.jit(functools.partial(Cache.for_one, ops, target.cache_spec, len(TEXT), NUM_DRAFTS))()
        results.append(one_pass(ops, target, cache, np.array(TEXT[:WIDTH]), *np.int32([WIDTH, 0, 0]))[1])
    assert (np.abs(np.float32(results[0]) - np.float32(results[1])).max(axis=1) > 0.05).all()


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate=False is not implemented"),
        ("qwen3.5", {"layer_scale": True}, "layer_scale=True is not implemented"),
        ("qwen3.5", {"layer_types": ["mamba"] * 3}, "layer_types other than"),
        ("qwen3.5", {"layer_types": ["full_attention"]}, "an entry for each layer"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, "exceeds the 8 experts"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4-moe", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma4-moe", {"rope_parameters": {"rope_theta": 1}}, "malformed"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "without a cache"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 2}, "layer_types other than"),
        ("gpt-oss", {"num_local_experts": 0}, "num_local_experts must be at least 1"),
        ("kimi", {"scoring_func": "softmax"}, "scoring_func='softmax' is not implemented"),
        ("kimi", {"index_topk": 2048}, "index_topk=2048"),
        ("minimax", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block=1"),
        ("minimax", {"index_block_size": 24}, "multiple of 16"),
    ],
)
def test_other_math_is_refused_by_name(name, changes, says, tmp_path):
    kind, _, settings = families.FAMILIES[name]
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(families.save(tmp_path, families.SIZES | settings | changes | {"model_type": kind}, {}))


def test_images_and_audio_are_refused(llms):
    with pytest.raises(InputError, match="without images or audio"):
        llms().chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}])
    with pytest.raises(InputError, match="without images or audio"):
        llms().generate({"prompt": "What is this?", "multi_modal_data": {"audio": [0.0]}})
