"""Quantised checkpoints, as their makers' packages write them."""

import families
import tiny
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams


def compress(source, folder, preset, group_size=None):
    """Returns the model that compressed-tensors makes of its own files."""
    model, scheme = tiny.oracle(source), preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations, scheme.weights.group_size = None, group_size or scheme.weights.group_size
    apply_quantization_config(
        model,
        QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", "re:.*0.self_attn.o_proj"]),
    )
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        peak = module.weight.abs().max() * (
            1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(0))
        )
        module.weight_scale.data = (
            calculate_qparams(-peak, peak, scheme.weights)[0].view_as(module.weight_scale).bfloat16().float()
        )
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
