"""Pack a real model with each format's own library, run the result, and compare it with the original.

Usage: python benchmarks/released_formats.py DATASET...

benchmarks/packers.py says how to install the libraries. The distributions are compared along the unquantised
model's greedy answers. GPTQ is calibrated on later prompts of the same data sets.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import packers
import safetensors.torch
import torch
from common import SMALL, encode_sets, load, machine
from compressed_tensors.quantization import preset_name_to_scheme  # type: ignore[import-untyped]
from transformers import AutoModelForCausalLM

from specjax import SamplingParams
from specjax.bench.forward import forward
from specjax.bench.measure import run_jobs
from specjax.engine import Engine

GROUP = 64  # SmolLM2's hidden sizes are no multiples of 128, which only AutoGPTQ accepts.
CALIBRATION_TEXTS, CALIBRATION_TOKENS = 8, 256

# A `quantization_config`, and a function that packs a weight, given also its inputs during calibration.
Release = tuple[dict[str, Any], Callable[[Any, Any], packers.Packed]]


def _gptq(**settings: Any) -> Release:
    return {"quant_method": "gptq", **settings}, lambda weight, x: packers.gptq(weight.float(), x, **settings)


def _compressed(preset: str, layout: str, **changes: Any) -> Release:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format, scheme.weights = layout, scheme.weights.model_copy(update=changes)
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    return settings, lambda weight, _: packers.compressed(weight, scheme)


RELEASES: dict[str, Release] = {
    "AutoAWQ, groups of 64": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP},
        lambda weight, _: packers.awq(weight.float(), GROUP),
    ),
    "AutoGPTQ int4, symmetric, groups of 128": _gptq(bits=4, group_size=128, sym=True, desc_act=False),
    "AutoGPTQ int4, zero points, desc_act, groups of 128": _gptq(
        bits=4, group_size=128, sym=False, desc_act=True
    ),
    "AutoGPTQ int8, symmetric, groups of 128": _gptq(bits=8, group_size=128, sym=True, desc_act=False),
    "compressed-tensors W4A16_ASYM, groups of 64": _compressed(
        "W4A16_ASYM", "pack-quantized", group_size=GROUP
    ),
    "compressed-tensors W8A16, groups of 64": _compressed("W8A16", "pack-quantized", group_size=GROUP),
    "compressed-tensors W8A8": _compressed("W8A8", "int-quantized"),
    "compressed-tensors NVFP4A16": _compressed("NVFP4A16", "nvfp4-pack-quantized"),
    "Model Optimizer NVFP4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda weight, _: packers.modelopt(weight.float()),
    ),
}


def inputs_of(model: Any, layers: dict[str, Any], texts: Any) -> dict[str, Any]:
    """The rows that each of `layers` multiplies while the model reads `texts`."""
    found: dict[Any, Any] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: found.update({layer: args[0].flatten(0, 1)}))
        for layer in layers.values()
    ]
    model.model(texts)
    for hook in hooks:
        hook.remove()
    return {name: found[layer] for name, layer in layers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--prompts", type=int, default=2, help="of each data set")
    args = parser.parse_args()

    original = load(args.model, max_model_len=1024)
    sets = encode_sets(original, args.datasets, 64).values()
    prompts = [prompt for group in sets for prompt in group[: args.prompts]]
    greedy = SamplingParams(temperature=0, max_tokens=128)
    answers = run_jobs(Engine(original), [(prompt, greedy) for prompt in prompts], concurrency=16).traces
    texts = [(p + a.token_ids[:-1], len(a.token_ids)) for p, a in zip(prompts, answers, strict=True)]

    def log_probs(logits_of: Callable[[list[int]], Any]) -> Any:
        rows = [torch.tensor(np.asarray(logits_of(text))[-count:]) for text, count in texts]
        return torch.cat(rows).log_softmax(1)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    truth = log_probs(lambda text: model(torch.tensor([text])).logits[0])
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    others = [prompt for turn in list(zip(*sets, strict=False))[args.prompts :] for prompt in turn]
    calibration = torch.tensor([token for prompt in others for token in prompt])
    calibration = calibration[: CALIBRATION_TEXTS * CALIBRATION_TOKENS].reshape(CALIBRATION_TEXTS, -1)
    inputs = inputs_of(model, layers, calibration)
    weights = {name: x.bfloat16() for name, x in model.named_parameters()}

    # The error is relative to the largest weight of its matrix.
    print(f"{args.model}; {machine(original)}; {len(truth)} positions\n")
    print(
        "| | Largest error of a weight | KL in transformers | KL in specjax | Same top token |"
        + "\n|"
        + "---|" * 5
    )
    for release, (settings, pack) in RELEASES.items():
        tensors = dict(weights)
        for name, layer in layers.items():
            own, layer.weight.data = pack(tensors.pop(f"{name}.weight"), inputs[name])
            tensors |= {f"{name}.{kind}": tensor.contiguous() for kind, tensor in own.items()}
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file(tensors, Path(folder) / "model.safetensors")
            config = original.files.config | {"quantization_config": settings}
            (Path(folder) / "config.json").write_text(json.dumps(config))
            loaded = load(folder, max_model_len=1024)
            error = max(
                np.abs(loaded.files.tensors[f"{name}.weight"].read() - layer.weight.numpy()).max()
                / layer.weight.abs().max().item()
                for name, layer in layers.items()
            )
        theirs = log_probs(lambda text: model(torch.tensor([text])).logits[0])
        ours = log_probs(lambda text, loaded=loaded: forward(loaded, text)[0])  # type: ignore[misc]
        distances = " | ".join(f"{(truth.exp() * (truth - x)).sum(1).mean():.3g}" for x in (theirs, ours))
        same = (ours.argmax(1) == truth.argmax(1)).float().mean()
        print(f"| {release} | {error:.1g} | {distances} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
