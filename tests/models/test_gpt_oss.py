"""gpt-oss as it was released: its MXFP4 experts, its repository and its drafters.

test_families.py compares the unquantised model with transformers.
"""

import json
import shutil

import families
import huggingface_hub
import numpy as np
import pairs
import passes
import published
import pytest
import safetensors.numpy
import tiny
import torch
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specjax.bench.drafts import draft_logits
from specjax.checkpoint import Checkpoint
from specjax.config import EngineConfig
from specjax.engine import load_model

MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with random MXFP4 experts, and the model with transformers' dequantisation of them."""
    model, rng = families.build("gpt-oss"), torch.Generator().manual_seed(0)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = (stack := tensors.pop(name)).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=rng, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], generator=rng, dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    config = model.config.to_dict() | {"quantization_config": MXFP4}
    return families.save(tmp_path_factory.mktemp("release"), config, tensors), model


def assert_matches(folder, model):
    """On the references, because the CPU's kernel for 4 bits rounds the activations."""
    ours, theirs = passes.run(folder, kernels="reference"), tiny.logits_of(model, passes.TEXT)
    np.testing.assert_allclose(ours[:, : theirs.shape[1]], theirs[: len(ours)], atol=1e-4)


def test_mxfp4_experts_match_transformers_and_stay_packed(release):
    assert_matches(*release)
    checkpoint = Checkpoint.open(str(release[0]))
    formats = {name: info.format for name, info in checkpoint.tensors.items() if len(info.shape) == 2}
    assert {name: checkpoint.packing(name) for name in formats} == formats
    experts = load_model(EngineConfig(model=release[0])).models.target.layers[0].mlp.experts
    assert experts.gate_up_proj.get_value().format == experts.down_proj.get_value().format == "mxfp4"


def test_the_release_is_converted_and_comes_back_for_transformers(release, run, tmp_path):
    run("convert", release[0], tmp_path / "out")
    assert_matches(tmp_path / "out", release[1])
    run("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    # Unless it is told to dequantise, transformers downloads kernels.
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back", **options).float().requires_grad_(False)
    assert_matches(release[0], back)


def test_the_other_copies_of_the_weights_are_not_downloaded(release, run, tmp_path, monkeypatch):
    hub, cache, shard = tmp_path / "hub", tmp_path / "cache", "model-00000-of-00000.safetensors"
    shutil.copytree(release[0], hub)
    index = {"weight_map": dict.fromkeys(Checkpoint.open(str(hub)).stored_tensors(), shard)}
    (hub / "model.safetensors").rename(hub / shard)
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    own = {path.name for path in hub.iterdir()}
    others = {"original/config.json", "original/model.safetensors", f"original/{shard}", "metal/model.bin"}
    cache.mkdir()

    def download(name, revision, **patterns):
        for file in filter_repo_objects(own | others, **patterns):
            assert file in own
            shutil.copy(hub / file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    load_model(EngineConfig(model="a/b"))
    run("convert", "a/b", tmp_path / "out")
    assert {path.name for path in cache.iterdir()} == own


@pytest.mark.parametrize(
    ("size", "total", "stored"), [("20b", 20_914_757_184, 13.76), ("120b", 116_829_156_672, 65.25)]
)
def test_the_sizes_are_those_of_the_releases(run, tmp_path, size, total, stored):
    settings = pairs.write(tmp_path, f"gpt-oss-{size}", "dflash")
    flags = "--speculative-config", json.dumps(settings["speculative_config"]), "--device", "mi355x", "--json"
    target, _ = json.loads(run("inspect", settings["model"], *flags).out)["checkpoints"]
    assert target["parameters"] == total
    assert sum(target["bytes"].values()) / 1e9 == pytest.approx(stored, rel=0.002)


def test_a_dflash_may_have_the_model_type_of_its_target(deep, tmp_path):
    """Z-Lab's code builds Qwen3's layers, whatever the config's model_type."""
    spec = {"model": published.save("zlab", tmp_path, model_type="gpt_oss")}
    loaded = load_model(
        EngineConfig(model=deep, speculative_config=spec | {"num_speculative_tokens": 4}, dtype="float32")
    )
    logits, _ = draft_logits(loaded, published.TEXT, published.ANCHORS)
    np.testing.assert_allclose(logits, published.recorded("zlab"), atol=1e-4)


def drafts(target, folder, tensors=None, **changes):
    spec = {
        "model": published.save("specforge-eagle3", folder, tensors, **changes),
        "num_speculative_tokens": 2,
    }
    loaded = load_model(EngineConfig(model=target, speculative_config=spec, dtype="float32"))
    return draft_logits(loaded, published.TEXT, published.ANCHORS)[0]


@pytest.mark.parametrize(("ids", "taps"), [([3, 5, 8], (3, 5, 8)), ([3, 5, 7], (4, 6, 8))])
def test_nested_ids_are_taps_only_if_they_cannot_be_layers(deep, tmp_path, ids, taps):
    folder = published.save(
        "specforge-eagle3", tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": ids}
    )
    assert (
        load_model(EngineConfig(model=deep, speculative_config={"model": folder})).models.drafter.taps == taps
    )


def test_an_eagle3_without_auxiliary_states_reads_the_final_state(deep, run, tmp_path):
    """An ordinary EAGLE-3 does the same if it gives its one tap the target's final norm, and `fc` is 1."""
    norm = safetensors.numpy.load_file(deep / "model.safetensors")["model.norm.weight"]
    same = {"rms_norm_eps": json.loads((deep / "config.json").read_text())["rms_norm_eps"]}
    tensors = published.tensors_of("specforge-eagle3")
    expected = drafts(
        deep,
        tmp_path / "ordinary",
        tensors | {"input_norm.weight": norm, "fc.weight": np.eye(len(norm), dtype=np.float32)},
        eagle_aux_hidden_state_layer_ids=[published.LAYERS],
        norm_before_fc=True,
        **same,
    )
    # The file may hold an `fc` all the same, which vLLM passes over.
    actual = drafts(deep, tmp_path / "final", eagle_config={"use_aux_hidden_state": False}, **same)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    flags = "--to", "speculators", "--target", deep
    assert "cannot express" in run("convert", tmp_path / "final", tmp_path / "out", *flags, status=2).err
