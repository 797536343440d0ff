"""What a `quantization_config` predicts, and what it refuses, before there are any weights."""

import json

import pairs
import pytest

import specjax
from specjax import CheckpointError
from specjax.checkpoint.declared import Declared
from specjax.config import EngineConfig
from specjax.engine import model_spec
from specjax.engine.startup import memory

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = {"type": "int", "num_bits": 4, "group_size": 128, "symmetric": False}
NVFP4 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
MODULES = [
    "model.layers.0.self_attn.q_proj",
    "model.layers.1.self_attn.q_proj",
    "model.layers.1.mlp.experts.7.up_proj",
    "lm_head",
]


def compressed(*groups, **settings):
    named = {str(i): {"targets": targets, "weights": weights} for i, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings}


def mixed(layers):
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "formats"),
    [
        (AWQ | {"modules_to_not_convert": ["model.layers.0.", "visual"]}, "- uint4_g128 uint4_g128 -"),
        (GPTQ | {"group_size": -1, "lm_head": True}, "uint4_g128 uint4_g128 uint4_g128 uint4_g128"),
        (
            GPTQ | {"dynamic": {r"+:.*\.0\.self": {"bits": 8}, "-:.*attn": {}, ".*": {"group_size": 64}}},
            "uint8_g128 - uint4 -",
        ),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "uint4_g128 uint4_g128 - -"),
        (
            compressed(
                (["Linear"], INT4),
                (["re:.*layers.1.self_attn", "lm_head"], {"type": "int", "num_bits": 8}),
                sparsity_config={"format": "dense"},
            ),
            "uint4_g128 int8_channel uint4_g128 int8_channel",
        ),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "fp8 fp8 nvfp4 -"),
        (compressed((["re:.*experts"], {"type": "float", "num_bits": 4, "group_size": 16})), "- - nvfp4 -"),
        (
            mixed(
                {
                    "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
                    "model.language_model.layers.1.mlp.experts": NVFP4,
                    "lm_head": NVFP4,
                }
            ),
            "- fp8_scaled nvfp4 nvfp4",
        ),
    ],
)
def test_each_modules_format_is_predicted(settings, formats):
    packing = Declared("a/b", settings).packing
    assert [packing(f"{module}.weight") or "-" for module in MODULES] == formats.split()


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (AWQ | {"version": "GEMV_fast"}, "awq in the gemv_fast layout"),
        (AWQ | {"backend": "llm-awq"}, "awq in the llm-awq layout"),
        (AWQ | {"bits": 8}, "awq of 8 bits"),
        (AWQ | {"bits": "four"}, "malformed"),
        (GPTQ | {"group_size": 16}, "gptq in groups of 16"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "gptq in the bitblas layout"),
        (GPTQ | {"is_marlin_format": True}, "gptq in the marlin layout"),
        (GPTQ | {"pack_dtype": "int16"}, "gptq packed as int16"),
        (GPTQ | {"dynamic": {".*mlp": {"bits": 3}}}, "gptq of 3 bits"),
        (GPTQ | {"dynamic": {"(": {}}}, "malformed"),
        (compressed((["Linear"], INT4), (["lm_head"], INT4 | {"num_bits": 6})), "asymmetric int6"),
        (compressed((["Linear"], INT4), format="marlin-24"), "marlin-24 layout"),
        (compressed((["Linear"], INT4), sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (mixed({"lm_head": {"quant_algo": "NVFP4_AWQ"}}), "Model Optimizer's NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
    ],
)
def test_a_variant_is_refused_by_name_from_the_config_alone(target, tmp_path, settings, says):
    config = json.loads((target / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(tmp_path)


@pytest.mark.parametrize(("settings", "bits"), [(AWQ, 4.25), ({"quant_method": "modelopt"} | NVFP4, 4.5)])
def test_a_27b_and_its_drafter_fit_one_r9700(tmp_path, settings, bits):
    pair = pairs.write(tmp_path, "Qwen3.5-27B", "dflash") | {"tensor_parallel_size": 1}
    config = EngineConfig.of(load_format="dummy", hf_overrides={"quantization_config": settings}, **pair)
    plan = model_spec(config, card="r9700")
    layers, vocabulary = 24.35e9, 2 * 248320 * 5120
    assert plan.budget().weights["target weights"] == pytest.approx(
        layers * bits / 8 + 2 * vocabulary, rel=0.005
    )
    assert memory.fit(plan.config, plan.layout, plan.budget()).max_len > 32768
