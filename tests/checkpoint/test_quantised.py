"""Quantised releases, written and read back by their makers' own packages."""

import json
import shutil

import families
import jax
import numpy as np
import pretend
import pytest
import safetensors.torch
import tiny
import torch
from passes import TEXT, run
from quantisers import as_modelopt, compress

import specjax
from specjax import CheckpointError
from specjax.checkpoint import Checkpoint
from specjax.config import EngineConfig
from specjax.engine import model_spec
from specjax_kernels import Weight

SIZES = {"hidden_size": 160, "intermediate_size": 288}  # Neither is a whole number of blocks of 128.


def formats_of(folder):
    plan = model_spec(EngineConfig(model=folder, dtype="float32"))
    [loaded] = plan.load()
    weights = [
        x
        for x in jax.tree.leaves(loaded.models, is_leaf=lambda x: isinstance(x, Weight))
        if isinstance(x, Weight)
    ]
    return {weight.format for weight in weights}


@pytest.mark.parametrize(
    ("preset", "group_size", "format"),
    [
        ("W4A16", 32, "int4"),
        ("FP8", None, "fp8_scaled"),
        ("FP8_DYNAMIC", None, "fp8_scaled"),
        ("FP8_BLOCK", None, "fp8_scaled"),
        ("MXFP4A16", None, "mxfp4"),
        ("MXFP8A16", None, "fp8"),
    ],
)
def test_compressed_tensors(preset, group_size, format, tmp_path):
    expanded = compress(
        tiny.save_model(tmp_path / "source", **SIZES), tmp_path / "packed", preset, group_size
    )
    ours, theirs = (Checkpoint.open(str(folder)).tensors for folder in (tmp_path / "packed", expanded))
    assert ours.keys() == theirs.keys()
    for name, info in ours.items():
        np.testing.assert_array_equal(np.float32(info.read()), theirs[name].read(), name)
        declared = Checkpoint.open(str(tmp_path / "packed")).packing(name)
        assert len(info.shape) == 1 or declared == info.format
    assert formats_of(tmp_path / "packed") == {format, "float32"}


def as_fp8(tensors, method):
    """Any codes and scales will do, since transformers reads them too."""
    rng, result = torch.Generator().manual_seed(0), dict(tensors)
    for name, x in tensors.items():
        if x.ndim == 2 and "proj" in name and "in_proj_a" not in name and "in_proj_b" not in name:
            result[name] = (x * 256).to(torch.float8_e4m3fn)
            if method == "mxfp8":
                scales = torch.randint(118, 121, (len(x), x.shape[1] // 32), generator=rng, dtype=torch.uint8)
            else:
                scales = (1 + torch.rand(-(-len(x) // 32), -(-x.shape[1] // 32), generator=rng)) / 384
            result[f"{name}_scale_inv"] = scales
    return result


@pytest.mark.parametrize(("method", "format"), [("fp8", "fp8_scaled"), ("mxfp8", "fp8")])
@pytest.mark.parametrize("kernels", ["cpu", pytest.param("pallas", marks=pytest.mark.rocm)])
def test_fp8_experts_match_transformers(method, format, kernels, tmp_path, monkeypatch):
    model = families.build("qwen3-moe", moe_intermediate_size=64)
    settings = {
        "quant_method": method,
        "weight_block_size": [1 if method == "mxfp8" else 32, 32],
        "activation_scheme": "dynamic",
    }
    config = model.config.to_dict() | {"quantization_config": settings}
    folder = families.save(tmp_path, config, as_fp8(families.one_by_one(model.state_dict()), method))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # So transformers widens the weights.
    expected = tiny.logits_of(tiny.oracle(folder), TEXT)
    if kernels == "pallas":
        pretend.use(monkeypatch, pretend.pallas())
    ours = run(folder)
    np.testing.assert_allclose(ours[:, : expected.shape[1]], expected[: len(ours)], atol=1e-4)
    assert formats_of(folder) == {format, "float32"}


@pytest.mark.parametrize(
    "name", ["kv_scale", "q_zero_point", "k_zero_point", "v_zero_point", "q_proj.input_zero_point"]
)
def test_scales_and_zero_points_of_the_cache_and_activations_are_passed_over(target, tmp_path, name):
    tensors = safetensors.torch.load_file(target / "model.safetensors")
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(1)}
    families.save(tmp_path, json.loads((target / "config.json").read_text()), tensors | extra)
    assert formats_of(tmp_path) == {"float32"}
    assert Checkpoint.open(str(tmp_path)).tensors.keys() == tensors.keys()


MODELOPT = {"quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0.self_attn.o_proj"]}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": MODELOPT}),
        ("config.json", {"quantization_config": MODELOPT | {"quant_method": "modelopt"}}),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quantization": MODELOPT}}),
    ],
)
def test_model_optimizers_fp8_is_sized_as_it_loads(target, tmp_path, file, content):
    config = json.loads((target / "config.json").read_text())
    families.save(tmp_path, config, as_modelopt(safetensors.torch.load_file(target / "model.safetensors")))
    (tmp_path / file).write_text(json.dumps(content | (config if file == "config.json" else {})))
    checkpoint = Checkpoint.open(str(tmp_path))
    formats = {name: info.format for name, info in checkpoint.tensors.items() if len(info.shape) == 2}
    assert {name: checkpoint.packing(name) for name in formats} == formats
    assert formats_of(tmp_path) == {"fp8_scaled", "float32"}


def test_hf_quant_config_refuses_nvfp4_before_the_weights_and_may_name_only_the_cache(target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    (path := tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(CheckpointError, match="Model Optimizer's NVFP4"):
        specjax.LLM(tmp_path)
    path.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    shutil.copy(target / "model.safetensors", tmp_path)
    assert formats_of(tmp_path) == {"float32"}


@pytest.mark.parametrize(
    ("settings", "extra", "says"),
    [
        ({"quant_method": "gptq"}, {}, "quantised with gptq"),
        ({"quant_method": "compressed-tensors"}, {}, "malformed"),
        ({"quant_method": "fp8", "transform_config": {"v": 1}}, {}, "transforms"),
        ({"quant_method": "fp8"}, {"lm_head.weight_zero_point": torch.ones(1)}, "weight_zero_point"),
        (
            {"quant_method": "fp8"},
            {"lm_head.weight": torch.ones(260, 64).to(torch.float8_e4m3fn)},
            "has no scales",
        ),
        (
            {"quant_method": "fp8"},
            {
                "lm_head.weight": torch.ones(260, 64).to(torch.float8_e4m3fn),
                "lm_head.weight_scale": torch.ones(260, 4),
            },
            r"F32 scales \(260, 4\)",
        ),
    ],
)
def test_other_quantisations_are_refused(target, tmp_path, settings, extra, says):
    config = json.loads((target / "config.json").read_text()) | {"quantization_config": settings}
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(
            families.save(tmp_path, config, safetensors.torch.load_file(target / "model.safetensors") | extra)
        )
