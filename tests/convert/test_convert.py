"""`specjax convert`: what it writes runs like its source, and comes back out as it went in."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import families
import huggingface_hub.constants
import jax
import numpy as np
import orbax.checkpoint as ocp
import own_drafters
import passes
import published
import pytest
import quantisers
import safetensors.torch
import tiny
import torch

import specjax
from specjax.bench.drafts import draft_logits
from specjax.checkpoint import Checkpoint
from specjax.config import EngineConfig
from specjax.engine import load_model
from specjax_convert import steps, writers

FIXTURE = Path(__file__).parent / "converted-v1"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(steps, "_CHUNK", 7000)
    monkeypatch.setattr(writers, "_PART_BYTES", 300_000)
    monkeypatch.setattr(writers, "_SHARD_BYTES", 300_000)


def assert_same_models(first, second):
    """The same modules with the same bits, which is to say the same logits."""
    ours, theirs = (load_model(EngineConfig(**settings)).models for settings in (first, second))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(a, b)


def tensors_in(folder):
    files = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    return {
        name: (x.dtype, x.shape, x.ravel().view(torch.uint8).numpy().tobytes())
        for file in files
        for name, x in file.items()
    }


def assert_comes_back(run, source, converted, *flags):
    run("convert", converted, converted.with_name("back"), *flags)
    # The dflash package saves its codebooks with a suffix, but it and vLLM load them without.
    expected = {name.replace("_codebook.weight", "_codebook"): x for name, x in tensors_in(source).items()}
    assert tensors_in(converted.with_name("back")) == expected
    assert Checkpoint.open(str(converted.with_name("back"))).config == Checkpoint.open(str(source)).config


@pytest.mark.parametrize("name", ["llama", *families.FAMILIES])
def test_a_target_is_the_same_converted_and_comes_back_bit_for_bit(run, tmp_path, target, name):
    source = (
        target if name == "llama" else families.save_release(name, families.build(name), tmp_path / "source")
    )
    run("convert", source, tmp_path / "out")
    assert_same_models({"model": source}, {"model": tmp_path / "out"})
    assert_comes_back(run, source, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3.5-moe", "int8"),
        ("qwen3-moe", "int4"),
        ("gemma4-moe", "fp8"),
        ("deepseek", "mxfp4"),
        ("gpt-oss", "mxfp4"),
    ],
)
def test_quantising_equals_quantising_at_load(run, tmp_path, name, format):
    """All widths are whole blocks here; other matrices stay unquantised."""
    sizes = {"moe_intermediate_size": 32} | {
        "qwen3.5-moe": {"shared_expert_intermediate_size": 32},
        "deepseek": {"v_head_dim": 16},
    }.get(name, {})
    model = families.build(name, **sizes)
    source = families.save(tmp_path / "source", model.config.to_dict(), model.state_dict())
    sizes = json.loads(run("convert", source, tmp_path / "out", "--quantize", format, "--json").out)["bytes"]
    engine = {"model": source, "kernels": "reference"}  # The CPU's tiles have padding, which may differ.
    assert_same_models(engine | {"quantization": format}, engine | {"model": tmp_path / "out"})
    assert sizes[format] > 0 < sizes["float32"]

    run("convert", tmp_path / "out", tmp_path / "hf", "--to", "hf", "--dtype", "fp32")
    [ours], theirs = (
        passes.run(tmp_path / "out", kernels="reference")[None],
        tiny.oracle(tmp_path / "hf"),
    )
    expected = tiny.logits_of(theirs, passes.TEXT)[: len(ours)]
    np.testing.assert_allclose(ours[:, : expected.shape[1]], expected, atol=2e-4)


def test_a_quantised_release_stays_as_it_is(run, tmp_path):
    source = tmp_path / "packed"
    quantisers.compress(tiny.save_model(tmp_path / "source"), source, "W4A16", 32)
    run("convert", source, tmp_path / "out")
    assert_same_models({"model": source}, {"model": tmp_path / "out"})
    assert_comes_back(run, source, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {"bits": 4, "group_size": 32}),
        ("gptq", {"bits": 8, "group_size": 32, "desc_act": True}),
        ("modelopt", {"quant_algo": "NVFP4"}),
    ],
)
def test_zero_points_orders_and_global_scales_stay_as_they_are(run, tmp_path, target, method, settings):
    source, _ = quantisers.with_random_codes(
        tiny.save_model(tmp_path / "a"), tmp_path / "b", method, **settings
    )
    run("convert", source, tmp_path / "out")
    assert_same_models({"model": source}, {"model": tmp_path / "out"})
    assert_comes_back(run, source, tmp_path / "out", "--to", "hf")
    run("convert", source, tmp_path / "cast", "--to", "hf", "--dtype", "bfloat16")
    before, after = tensors_in(source), tensors_in(tmp_path / "cast")
    assert {name for name in before if before[name] != after[name]} == {
        "lm_head.weight",
        "model.embed_tokens.weight",
    }
    assert "cannot quantise to it" in run("convert", target, tmp_path / "no", "-q", "awq", status=2).err


@pytest.mark.parametrize("kind", ["native", "assistant"])
def test_mtp_is_converted_too(run, tmp_path, kind):
    if kind == "native":
        source = own_drafters.with_mtp("qwen3.5-moe", tmp_path / "source")[0]
        engines = [
            {"model": model, "speculative_config": {"method": "mtp"}} for model in (source, tmp_path / "out")
        ]
    else:
        target, source = (
            own_drafters.with_assistant("gemma4-small", tmp_path, True)[0],
            tmp_path / "assistant",
        )
        engines = [
            {"model": target, "speculative_config": {"model": model}} for model in (source, tmp_path / "out")
        ]
    run("convert", source, tmp_path / "out")
    assert_same_models(*engines)
    assert_comes_back(run, source, tmp_path / "out", "--to", "hf")
    run("convert", source, tmp_path / "out", "-q", "int8", "--force")
    assert "int8" in str(load_model(EngineConfig(**engines[1])).models.drafter.layers[0])


INEXPRESSIBLE = {
    "zlab-scales-last-layer": "input_embedding_scale",
    "zlab-dflash2-three-taps-scales": "output_multiplier",
}


QUICK = [
    "speculators-eagle3",
    "speculators-dspark",
    "zlab",
    "speculators-dflash2",
    "specforge-eagle3",
    "specforge-eagle3-options",
    "deepspec-dspark-gated",
    *INEXPRESSIBLE,
]


@pytest.mark.parametrize("case", tiny.crossed(published.cases(), quick=[(case,) for case in QUICK]))
def test_a_drafter_is_the_same_converted_and_in_speculators_layout(run, tmp_path, deep, case):
    source = published.save(case, tmp_path / "source")
    run("convert", source, tmp_path / "out")
    assert_same_models(
        *({"model": deep, "speculative_config": {"model": x}} for x in (source, tmp_path / "out"))
    )
    arguments = "convert", tmp_path / "out", tmp_path / "moved", "--target", deep, "--to", "speculators"
    if case.startswith("zlab"):
        assert_comes_back(run, source, tmp_path / "out", "--to", "zlab", "--target", deep)
    if case in INEXPRESSIBLE:
        assert INEXPRESSIBLE[case] in run(*arguments, status=2).err and not (tmp_path / "moved").exists()
    elif case.startswith("speculators"):
        assert_comes_back(run, source, tmp_path / "out", *arguments[3:])
    else:
        run(*arguments)
        config = {"model": tmp_path / "moved", "num_speculative_tokens": published.NUM_DRAFTS}
        loaded = load_model(EngineConfig(model=deep, speculative_config=config, dtype="float32"))
        expected = published.recorded(case)
        logits = draft_logits(loaded, published.TEXT, published.ANCHORS)[0][:, : expected.shape[1]]
        ids = published.DRAFT_IDS if expected.shape[2] < tiny.VOCAB else slice(None)
        logits = jax.nn.log_softmax(logits) if "dflash2" in case else logits
        np.testing.assert_allclose(logits[..., ids], expected, atol=1e-4)


def test_a_drafter_goes_to_z_labs_layout_if_it_can(run, tmp_path, deep):
    source, flags = published.save("zlab-non-causal-window", tmp_path / "source"), ("--target", deep, "--to")
    run("convert", source, tmp_path / "there", *flags, "speculators")
    run("convert", tmp_path / "there", tmp_path / "back", *flags, "Z-Lab")
    assert tensors_in(tmp_path / "back") == tensors_in(source)
    ours, theirs = (own_drafters.our_logits(deep, model=folder) for folder in (source, tmp_path / "back"))
    np.testing.assert_array_equal(ours, theirs)
    for case, says in (("speculators-dflash", "draft_vocab_size"), ("deepspec-dflash", "sample_from_anchor")):
        assert (
            says
            in run(
                "convert", published.save(case, tmp_path / case), tmp_path / "no", *flags, "zlab", status=2
            ).err
        )


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("specforge-eagle3", "speculators"),
        ("zlab", "speculators"),
        ("deepspec-dspark-vanilla", "speculators"),
        ("speculators-eagle3", "speculators"),
        ("speculators-dflash", "speculators"),
        ("speculators-dflash-mixed-masks", "speculators"),
        ("zlab", "zlab"),
    ],
)
def test_a_written_config_is_whole_though_its_source_had_no_hidden_act(run, tmp_path, deep, case, layout):
    """Drafters that the first release trained have none."""
    config = config_in(source := published.save(case, tmp_path / "source"))
    del config.get("transformer_layer_config", config)["hidden_act"]
    (source / "config.json").write_text(json.dumps(config))
    run("convert", source, tmp_path / "out", "--to", layout, "--target", deep)
    published.assert_whole(config_in(tmp_path / "out"))
    before, after = (published.read_config(folder) for folder in (source, tmp_path / "out"))
    assert after.masks == before.masks


def test_a_config_that_is_made_for_z_labs_layout_is_whole(run, tmp_path, deep):
    run(
        "convert",
        published.save("zlab", tmp_path / "a"),
        tmp_path / "b",
        "--to=speculators",
        "--target",
        deep,
    )
    run("convert", tmp_path / "b", tmp_path / "c", "--to=zlab")
    published.assert_whole(config_in(tmp_path / "c"))


def test_an_expanded_drafter_no_longer_claims_to_be_quantised(run, tmp_path, deep):
    tensors = {name: torch.tensor(x) for name, x in published.tensors_of("zlab").items()}
    config, source = published.cases()["zlab"]["config"], tmp_path / "source"
    families.save(source, config, quantisers.as_modelopt(tensors))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    run("convert", source, tmp_path / "out", "--to", "speculators", "--target", deep)
    assert {info.format for info in Checkpoint.open(str(tmp_path / "out")).tensors.values()} == {None}
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()


def test_minimaxs_router_stays_float32(run, tmp_path):
    source = families.save_release("minimax", families.build("minimax"), tmp_path / "source")
    run("convert", source, tmp_path / "out", "--to", "hf", "--dtype", "bfloat16")
    before, after = tensors_in(source), tensors_in(tmp_path / "out")
    [kept] = [name for name, (dtype, shape, _) in after.items() if len(shape) > 1 and dtype != torch.bfloat16]
    assert kept.endswith("moe.gate.weight") and after[kept] == before[kept]


@pytest.mark.parametrize("kind", ["target", "drafter"])
def test_offline_a_model_converts_without_the_files_that_serving_never_fetched(
    run, tmp_path, monkeypatch, target, kind
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = target if kind == "target" else published.save("zlab", tmp_path / "source")
    root, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(source, root / "snapshots" / commit)
    # The Hub's client keeps a repository's listing, and so knows what the copy lacks.
    names = [*(path.name for path in source.iterdir()), "README.md", "LICENSE"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    for name, text in {"refs/main": commit, f"trees/{commit}.json": json.dumps(listing)}.items():
        (root / name).parent.mkdir()
        (root / name).write_text(text)
    run("convert", "someone/tiny", out := tmp_path / "out")
    assert {path.name for path in source.glob("*.j*")} <= {path.name for path in out.iterdir()}
    assert Checkpoint.open(str(out)).tensors.keys() == Checkpoint.open(str(source)).tensors.keys()


def test_verify_compares_a_result_with_its_source(run, tmp_path, target, deep, one_bucket):
    found = json.loads(run("convert", target, tmp_path / "int4", "-q", "int4", "--verify", "--json").out)[
        "verification"
    ]
    assert 0.3 < found["top1_agreement"] < 1 and 0.01 < found["kl"] < 2 and found["positions"] > 50
    source = published.save("zlab", tmp_path / "drafter")
    assert "Give --target" in run("convert", source, tmp_path / "out", "--verify", status=2).err
    found = json.loads(run("convert", source, tmp_path / "out", "--verify", "--target", deep, "--json").out)[
        "verification"
    ]
    assert found["accepted_length"] == found["source_accepted_length"] >= 1


def test_it_is_self_contained_and_orbax_restores_it(run, tmp_path, target):
    source = tiny.edited(target, tmp_path / "my model")
    (source / "modeling.py").write_text("raise SystemExit")
    (source / "config.json").write_bytes(
        b"\xef\xbb\xbf" + (source / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    (source / "model.safetensors").rename(tmp_path / "blob")
    (source / "model.safetensors").symlink_to("../blob")
    assert "Would write a llama target" in run("convert", source, tmp_path / "o ut", "--dry-run").out
    assert {path.name for path in tmp_path.iterdir()} == {"my model", "blob"}
    run("convert", source, out := tmp_path / "o ut", "--dtype", "half")
    assert not any(path.is_symlink() or path.suffix == ".py" for path in out.rglob("*"))
    llm = specjax.LLM(out)
    assert llm._loaded.files.dtype == "float16" and llm._loaded.tokenizer.has_chat_template
    chunks = json.loads((out / "specjax.json").read_text())["tensors"]["lm_head.weight"]["chunks"]
    leaves = [
        ocp.PyTreeCheckpointer().restore(out / "weights" / part)[leaf]
        for part, leaf in (chunk["path"].split("/") for chunk in chunks)
    ]
    np.testing.assert_array_equal(
        np.concatenate(leaves), safetensors.torch.load_file(tmp_path / "blob")["lm_head.weight"].half()
    )
    assert len(chunks) > 1


def test_inspect_tells_what_a_checkpoint_is(run, tmp_path, target, deep):
    source = published.save("deepspec-dspark-vanilla", tmp_path / "source")
    run("convert", source, tmp_path / "out", "-q", "int8")
    out = run("inspect", tmp_path / "out").out
    assert all(
        words in out
        for words in ("drafter for dspark", "DeepSpec", "of int8", "converted from", "num_hidden_layers 8")
    )
    assert "The drafter fits it" in run("inspect", deep, "--spec-model", tmp_path / "out").out
    out, err = run("inspect", target, "--spec-model", source, status=2)
    assert "a llama target" in out and "num_hidden_layers 8, but this one has 2" in err


def test_a_version_1_checkpoint_still_opens():
    """A random Llama after `specjax convert -q int8`, with transformers' logits for its source."""
    expected = np.load(FIXTURE / "expected.npy")
    logits = passes.run(FIXTURE)[: len(expected), : expected.shape[1]]
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


def test_the_example_runs_on_real_weights(tmp_path):
    script, path = (
        Path(__file__).parents[2] / "examples" / "convert.sh",
        f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    result = subprocess.run(
        ["sh", script], cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"top token agrees in (9\d|100)\..*MiB of int8.*Paris", result.stdout, re.DOTALL)
