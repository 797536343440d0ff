"""Quantised checkpoints, as their makers' packages write them."""

import json

import families
import safetensors.torch
import tiny
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

from specjax.checkpoint import Checkpoint


def compress(source, folder, preset, group_size=None, activations=False, **changes):
    """Returns the model that compressed-tensors makes of its own files. `changes` go to the weights."""
    model, scheme = tiny.oracle(source), preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = scheme.input_activations if activations else None
    group_size = None if changes.get("strategy") == "channel" else group_size or scheme.weights.group_size
    scheme.weights = scheme.weights.model_copy(update=changes | {"group_size": group_size})
    apply_quantization_config(
        model,
        QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", "re:.*0.self_attn.o_proj"]),
    )
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        peak = module.weight.abs().max() * (
            1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(0))
        )
        if (overall := getattr(module, "weight_global_scale", None)) is not None:
            overall.data = 6 * 448 / peak.max().reshape(1)
        low = -peak if scheme.weights.symmetric else -peak.flip(0).square()
        scales, zero_points = calculate_qparams(low, peak, scheme.weights, overall)
        module.weight_scale.data = scales.view_as(module.weight_scale).bfloat16().float()
        if not scheme.weights.symmetric:
            module.weight_zero_point.data = zero_points
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    families.save(folder, model.config.to_dict(), model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return families.save(
        folder.with_name("expanded"),
        model.config.to_dict(),
        {name: x.float() for name, x in model.state_dict().items() if name.endswith(".weight")},
    )


def as_modelopt(tensors):
    """A scale for each matrix. The first layer's output projection stays as it is."""
    result = dict(tensors)
    for name, x in tensors.items():
        if x.ndim == 2 and "proj" in name and "0.self_attn.o_proj" not in name:
            result |= {name: (x * 256).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 256)}
            result[name.replace("weight", "input_scale")] = torch.tensor(1.0)
    return result


def _random_module(method, outputs, inputs, seed, settings):
    """The tensors of one module. Modules whose `seed` is the same have the same `g_idx`."""
    size = inputs**-0.5
    if method == "modelopt":
        return {
            "weight": torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
            "weight_scale": (448 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn),
            "weight_scale_2": (0.5 + torch.rand(())) * size / 750,
            "input_scale": torch.tensor(1.0),
        }
    bits, group_size = settings["bits"], settings["group_size"]
    count, per_word = -(-inputs // group_size), 32 // bits
    shape = (inputs, outputs // 8) if method == "awq" else (inputs // per_word, outputs)
    tensors = {
        "qweight": torch.randint(-(2**31), 2**31, shape, dtype=torch.int32),
        "qzeros": torch.randint(-(2**31), 2**31, (count, outputs // per_word), dtype=torch.int32),
        "scales": ((0.5 + torch.rand(count, outputs)) * 2 * size / 2**bits).half(),
    }
    if method == "gptq":  # AutoGPTQ has written biases of zeros.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        order = order if settings.get("desc_act") else torch.arange(inputs)
        tensors |= {"g_idx": (order // group_size).int(), "bias": torch.zeros(outputs).half()}
    return tensors


def with_random_codes(source, folder, method, **settings):
    """`source` with random codes in its projections, and a copy with the values that specjax reads from them.

    test_quantised.py checks that reading against each format's library.
    """
    torch.manual_seed(0)
    tensors = families.one_by_one(safetensors.torch.load_file(source / "model.safetensors"))
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        seed = sum(module.rpartition(".")[0].encode()) + module.endswith(("o_proj", "down_proj"))
        own = _random_module(method, *tensors.pop(f"{module}.weight").shape, seed, settings)
        tensors = {f"{module}.{name}": x for name, x in own.items()} | tensors
    config = json.loads((source / "config.json").read_text())
    families.save(folder, config | {"quantization_config": {"quant_method": method} | settings}, tensors)
    values = {
        name: torch.tensor(info.read())
        for name, info in Checkpoint.open(str(folder)).tensors.items()
        if not name.endswith(".bias") or info.read().any()
    }
    return folder, families.save(folder.with_name("expanded"), config, values)
