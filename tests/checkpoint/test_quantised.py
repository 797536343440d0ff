"""Quantised releases, written and read back by their makers' own packages."""

import json
import shutil
from pathlib import Path

import families
import jax
import numpy as np
import pretend
import pytest
import safetensors.torch
import tiny
import torch
from passes import TEXT, run
from quantisers import as_modelopt, compress, with_random_codes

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
    ("preset", "changes", "format"),
    [
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "uint4"),
        ("W8A16", {"group_size": 32}, "uint8"),
        ("W8A16", {"group_size": 32, "symmetric": False}, "uint8"),
        ("W8A16", {"strategy": "channel"}, "int8_channel"),
        ("W8A8", {"activations": True}, "int8_channel"),
        ("W8A8", {"activations": True, "group_size": 32, "strategy": "group", "symmetric": False}, "uint8"),
        ("NVFP4", {"activations": True}, "nvfp4"),
        ("FP8", {}, "fp8_scaled"),
        ("FP8_DYNAMIC", {}, "fp8_scaled"),
        ("FP8_BLOCK", {}, "fp8_scaled"),
        ("MXFP4A16", {}, "mxfp4"),
        ("MXFP8A16", {}, "fp8"),
    ],
)
def test_compressed_tensors(preset, changes, format, tmp_path):
    expanded = compress(tiny.save_model(tmp_path / "source", **SIZES), tmp_path / "packed", preset, **changes)
    ours, theirs = (Checkpoint.open(str(folder)).tensors for folder in (tmp_path / "packed", expanded))
    assert ours.keys() == theirs.keys()
    for name, info in ours.items():
        rounding = 2.0**-8 * (info.format == "nvfp4")  # The package rounds those values to bfloat16.
        np.testing.assert_allclose(np.float32(info.read()), theirs[name].read(), rounding, err_msg=name)
        declared = Checkpoint.open(str(tmp_path / "packed")).packing(name)
        assert len(info.shape) == 1 or declared == info.format
    assert formats_of(tmp_path / "packed") == {format, "float32"}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
RECORDED = {  # What tests/oracles/record_quantised.py asked each library for, and the format that holds it.
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, "uint4_g128"),
    "gptq": (GPTQ | {"group_size": -1}, "uint4"),
    "gptq-zero-points": (GPTQ | {"sym": False}, "uint4"),
    "gptq-desc-act": (GPTQ | {"group_size": 32, "sym": False, "desc_act": True}, "uint4"),
    "gptq-8": (GPTQ | {"bits": 8, "group_size": 64, "sym": False, "desc_act": True}, "uint8"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
}


def recorded(case):
    """A module's tensors, and the values that their library reads from them."""
    tensors = safetensors.torch.load_file(Path(__file__).parents[1] / "oracles" / "quantised.safetensors")
    own = {f"m.{name.partition('/')[2]}": x for name, x in tensors.items() if name.startswith(f"{case}/")}
    return own, own.pop("m.values").numpy()


def weight_in(folder):
    [info] = Checkpoint.open(str(folder)).tensors.values()
    return info


@pytest.mark.parametrize("case", RECORDED)
def test_each_library_reads_the_same_values(case, tmp_path):
    (tensors, values), (settings, format) = recorded(case), RECORDED[case]
    info = weight_in(families.save(tmp_path, {"quantization_config": settings}, tensors))
    assert (info.format, info.read_order() is not None) == (format, settings.get("desc_act", False))
    np.testing.assert_array_equal(info.read(), values)
    # A device's share may start within a word of outputs, and within a group of inputs.
    rows, columns = slice(3, 21), slice(32, 64)
    share = info.read_packed((rows, columns))
    inputs = columns if share.order is None else np.sort(share.order[0])
    np.testing.assert_array_equal(share.values(), values[rows, inputs])


def test_gptq_as_autogptq_saves_it_and_in_its_second_version(tmp_path):
    tensors, values = recorded("gptq-zero-points")
    tensors["m.qzeros"] += 0x11111111  # This is how GPTQModel converts them.
    settings = {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2", "model_file_base_name": "4bit"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    for config in ({}, {"quantization_config": GPTQ}):
        (families.save(tmp_path, config, tensors) / "model.safetensors").rename(tmp_path / "4bit.safetensors")
        np.testing.assert_array_equal(weight_in(tmp_path).read(), values)


def test_compressed_tensors_reordered_groups_are_gptqs(tmp_path):
    """The package no longer writes them, so GPTQ's tensors are transposed into its layout."""
    gptq, values = recorded("gptq-desc-act")
    tensors = {"packed": gptq["m.qweight"].T, "scale": gptq["m.scales"].T, "g_idx": gptq["m.g_idx"]}
    tensors["zero_point"] = (gptq["m.qzeros"] + 0x11111111).T
    weights = {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    families.save(
        tmp_path, {"quantization_config": settings}, {f"m.weight_{k}": x for k, x in tensors.items()}
    )
    np.testing.assert_array_equal(weight_in(tmp_path).read(), values)


def test_a_weight_outside_the_prefix_may_lack_the_tensors_of_another_shard(tmp_path):
    tensors, values = recorded("awq")
    families.save(
        tmp_path, {"quantization_config": RECORDED["awq"][0]}, tensors | {"n.qweight": tensors["m.qweight"]}
    )
    np.testing.assert_array_equal(
        Checkpoint.open(str(tmp_path)).tensors_under("m.")["m.weight"].read(), values
    )


def test_symmetric_gptq_needs_no_zero_points(tmp_path):
    tensors, values = recorded("gptq")
    del tensors["m.qzeros"], tensors["m.g_idx"]
    families.save(tmp_path, {"quantization_config": RECORDED["gptq"][0]}, tensors)
    np.testing.assert_array_equal(weight_in(tmp_path).read(), values)


def test_scales_that_float16_cannot_hold_lose_nothing(tmp_path):
    tensors, _ = recorded("awq")
    config, read = {"quantization_config": RECORDED["awq"][0]}, []
    for factor in (1, 2.0**-30):
        scaled = tensors | {"m.scales": tensors["m.scales"].bfloat16() * factor}
        read.append(weight_in(families.save(tmp_path, config, scaled)).read() / factor)
    np.testing.assert_array_equal(*read)


@pytest.mark.parametrize(
    ("changes", "settings", "says"),
    [
        (
            {"m.g_idx": torch.zeros(96, dtype=torch.int32)},
            RECORDED["gptq-desc-act"][0],
            "groups of 32 inputs",
        ),
        ({"m.qzeros": torch.zeros(3, 3, dtype=torch.int32)}, GPTQ, r"qzeros I32 \(3, 3\)"),
        ({}, None, "the quantization_config does not say so"),
    ],
)
def test_gptq_tensors_that_do_not_fit_are_refused(changes, settings, says, tmp_path):
    families.save(tmp_path, {"quantization_config": settings}, recorded("gptq-desc-act")[0] | changes)
    with pytest.raises(CheckpointError, match=says):
        weight_in(tmp_path).read()


@pytest.mark.parametrize(
    ("method", "settings", "flag", "formats"),
    [
        ("awq", {"bits": 4, "group_size": 128}, "awq_marlin", {"uint4_g128", "uint4"}),
        ("gptq", {"bits": 4, "group_size": 32, "desc_act": True}, "gptq", {"uint4"}),
        ("modelopt", {"quant_algo": "NVFP4"}, "modelopt_fp4", {"nvfp4"}),
    ],
)
def test_packed_experts_match_transformers(method, settings, flag, formats, tmp_path):
    model = families.build("qwen3-moe", hidden_size=128, moe_intermediate_size=64)
    source = families.save(tmp_path / "source", model.config.to_dict(), model.state_dict())
    folder, expanded = with_random_codes(source, tmp_path / "packed", method, **settings)
    expected = tiny.logits_of(tiny.oracle(expanded), TEXT)
    ours = run(folder, kernels="reference", quantization=flag)  # The CPU's kernels round the activations.
    np.testing.assert_allclose(ours[:, : expected.shape[1]], expected[: len(ours)], atol=1e-4)
    assert formats_of(folder) == formats | {"float32"}


def test_projections_that_run_as_one_need_the_same_order(target, tmp_path):
    folder, _ = with_random_codes(target, tmp_path / "packed", "gptq", bits=4, group_size=32, desc_act=True)
    tensors, name = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        "model.layers.0.mlp.up_proj.g_idx",
    )
    families.save(folder, Checkpoint.open(str(folder)).config, tensors | {name: tensors[name].flip(0)})
    with pytest.raises(CheckpointError, match=r"up_proj.weight and .*gate_proj.weight .* g_idx differ"):
        specjax.LLM(folder)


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
    "name", ["q_scale", "q_zero_point", "k_zero_point", "v_zero_point", "q_proj.input_zero_point"]
)
def test_zero_points_of_the_cache_and_scales_of_activations_are_passed_over(target, tmp_path, name):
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


def test_hf_quant_config_refuses_int4_before_the_weights_and_may_name_only_the_cache(target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    (path := tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(CheckpointError, match="Model Optimizer's W4A8_AWQ"):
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
