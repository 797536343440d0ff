"""The variants of Qwen2 and Mistral. `test_families.py` has the usual form of each."""

import json
from dataclasses import replace

import families
import numpy as np
import pairs
import pytest
import tiny
import torch
import transformers

import specjax
from specjax import CheckpointError
from specjax.bench.forward import forward
from specjax.checkpoint import Checkpoint
from specjax.config import EngineConfig
from specjax.drafters.formats.reading import SHAPES_ONLY
from specjax.engine import load_model, model_spec
from specjax.models import build_model

TEXT = tiny.random_tokens(40)
SIZES = families.SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 8192}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
QWEN2, MISTRAL = {"model_type": "qwen2"}, {"model_type": "mistral"}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        QWEN2 | {"sliding_window": 8, "max_window_layers": 0},
        QWEN2 | {"use_sliding_window": True, "max_window_layers": 2},
        QWEN2 | {"use_sliding_window": True, "sliding_window": 8},
        QWEN2 | {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
        QWEN2 | {"use_sliding_window": True, "sliding_window": 8, "layer_types": ALTERNATING},
        MISTRAL,
        MISTRAL | {"sliding_window": None},
        MISTRAL | {"sliding_window": 8, "use_sliding_window": False},
        MISTRAL | {"sliding_window": 8, "layer_types": ALTERNATING},
        {"model_type": "ministral", "sliding_window": 8},
    ],
)
def test_each_layer_has_the_window_that_transformers_gives_it(tmp_path, keys):
    theirs = transformers.AutoConfig.from_pretrained(write_config(tmp_path, SIZES | keys))
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 3
    model = build_model(Checkpoint.open(str(tmp_path)), SHAPES_ONLY)
    expected = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert [layer.mixer.mask.window for layer in model.layers] == expected
    assert [model.cache_spec.groups[layer.mixer.place.group].window for layer in model.layers] == expected


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_language_model_in_a_wrapper_that_claims_to_be_tied(tmp_path, is_tied):
    text = SIZES | {
        "model_type": "ministral",
        "head_dim": 32,
        "sliding_window": 8,
        "layer_types": ALTERNATING,
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=is_tied)
    model = families.randomise(transformers.Mistral3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "saved")
    folder = tiny.edited(tmp_path / "saved", tmp_path / "model", tie_word_embeddings=True)
    [logits] = forward(load_model(EngineConfig(model=folder, dtype="float32", max_model_len=64)), TEXT, ())
    np.testing.assert_allclose(logits, model(torch.tensor([TEXT])).logits[0], atol=1e-4)
    assert (build_model(Checkpoint.open(str(folder), dummy=True), SHAPES_ONLY).lm_head is None) == is_tied


def wrapped(**keys):
    return {"model_type": "mistral3", "text_config": SIZES | keys}


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        (QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config is not"),
        (QWEN2 | {"is_causal": False}, "is_causal=False"),
        (QWEN2 | {"layer_types": ALTERNATING}, "no window is in use"),
        (QWEN2 | {"architectures": ["Qwen2ForRewardModel"]}, "does not generate text"),
        ({"model_type": "qwen2_moe"}, "family 'qwen2_moe'"),
        ({"model_type": "mixtral"}, "family 'mixtral'"),
        (MISTRAL | {"llama_4_scaling": {"beta": 0.1}}, r"llama_4_scaling=.* is not implemented\."),
        (MISTRAL | {"sliding_window": [None, 8]}, "sliding_window"),
        (wrapped(model_type="ministral3", rope_parameters={"llama_4_scaling_beta": 0.1}), "scaling_beta=0.1"),
        (wrapped(model_type="mistral4"), "model_type='mistral4'"),
    ],
)
def test_other_math_is_refused_by_name(tmp_path, keys, says):
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(write_config(tmp_path, SIZES | keys))


@pytest.mark.parametrize("kind", ["qwen2", "mistral"])
def test_a_drafter_whose_own_layers_have_such_a_type_is_refused(target, tmp_path, kind):
    write_config(tmp_path, SIZES | {"model_type": kind, "architectures": ["LlamaForCausalLMEagle3"]})
    with pytest.raises(CheckpointError, match=f"layers of model_type '{kind}'"):
        specjax.LLM(target, spec_model=str(tmp_path))


def test_an_mtp_layer_has_no_window(tmp_path):
    write_config(tmp_path, SIZES | MISTRAL | {"mtp_num_hidden_layers": 1})
    spec = model_spec(EngineConfig(model=tmp_path, spec_method="mtp", load_format="dummy"))
    assert [pool.group.window for pool in replace(spec.layout, num_pages=8).pools] == [4096, None]


def inspect(run, folder, name, method, *flags):
    settings = pairs.write(folder, name, method)
    flags += "-sc", json.dumps(settings["speculative_config"]), "--device", "mi355x", "--json"
    return json.loads(run("inspect", settings["model"], *flags).out)


@pytest.mark.parametrize(
    ("name", "method", "parameters", "kib_a_token"),
    [("Qwen2.5-7B", "draft_model", 7_615_616_512, 56), ("Mistral-7B-v0.3", "eagle3", 7_248_023_552, 128)],
)
def test_inspect_gives_the_known_sizes(run, tmp_path, name, method, parameters, kib_a_token):
    sizes = inspect(run, tmp_path, name, method)["target"]
    assert (sizes["parameters"], sizes["cache_bytes_per_token"]) == (parameters, kib_a_token << 10)


def test_windows_get_the_whole_cache_if_every_layer_has_one(run, tmp_path):
    flags = "--max-num-seqs", 4, "--kv-cache-memory-bytes", "16G"
    found = inspect(run, tmp_path, "Mistral-7B-v0.1", "ngram", *flags)
    assert found["target"]["fixed_bytes_per_sequence"] == 512 << 20
    assert (found["cache_tokens"], found["sequences_at_max_model_len"]) == (2**17, 32)
