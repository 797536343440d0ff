"""The targets against transformers."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import specjax
from specjax import SamplingParams
from specjax.bench.forward import forward
from specjax.config import EngineConfig
from specjax.engine import load_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "head_dim": 16},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama-odd-sizes": {"hidden_size": 40, "intermediate_size": 50, "head_dim": 10},
    "llama3-rope": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "qwen3": {"family": "qwen3", "rms_norm_eps": 1e-2},
    "qwen3-yarn": {"family": "qwen3", "rope_parameters": YARN | {"rope_theta": 1e3}},
}
TEXT = tiny.random_tokens(70)


def run(folder, taps=(), **settings):
    return forward(load_model(EngineConfig(model=folder, **{"dtype": "float32"} | settings)), TEXT, taps)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_taps_match_transformers(tmp_path, name, kernels):
    folder = tiny.save_model(tmp_path, **MODELS[name])
    model = tiny.oracle(folder)
    expected = model(torch.tensor([TEXT]), output_hidden_states=True)
    logits, *taps, last = run(folder, (0, 1, 2), kernels=kernels)
    np.testing.assert_allclose(logits, expected.logits[0], atol=1e-4)
    np.testing.assert_allclose(taps, torch.cat(expected.hidden_states[:2]), atol=1e-4)
    np.testing.assert_allclose(model.model.norm(torch.tensor(last)), expected.hidden_states[2][0], atol=1e-4)
    assert not np.allclose(last, expected.hidden_states[2][0], atol=0.1)  # The last tap has no norm.


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2.0}])
def test_the_older_config_spelling_matches_transformers(target, tmp_path, scaling):
    folder = tiny.edited(target, tmp_path, drop=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    [logits] = run(folder)
    np.testing.assert_allclose(logits, tiny.logits_of(tiny.oracle(folder), TEXT), atol=1e-4)
    assert not np.allclose(logits, run(target)[0], atol=0.01)


def test_a_sharded_checkpoint_with_a_bom_in_a_folder_with_spaces(target, tmp_path):
    folder = tiny.save_model(tmp_path / "my model", shard_size="100KB")
    config = folder / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert len(list(folder.glob("*.safetensors"))) > 2
    np.testing.assert_array_equal(run(folder), run(target))


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ({"dtype": "float16"}, 1e-4, 4e-3),
        ({"dtype": "bfloat16"}, 1e-3, 0.03),
        ({"quantization": "int8"}, 5e-3, 0.06),
        ({"quantization": "mxfp4"}, 0.06, 0.55),
    ],
)
def test_each_format_errs_by_about_its_precision(target, oracle, kernels, settings, low, high):
    expected = tiny.logits_of(oracle, TEXT)
    [logits] = run(target, kernels=kernels, **settings)
    assert low < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < high


def test_smollm2_in_float32_gives_the_greedy_tokens_of_transformers():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOLLM2), tiny.oracle(SMOLLM2)
    questions = [
        "What is the capital of France?",
        "Write a Python function that adds two numbers.",
        "Übersetze: 猫",
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    drafter = {"model": SMOLLM2, "quantization": "mxfp4", "num_speculative_tokens": 4}
    llm = specjax.LLM(SMOLLM2, dtype="float32", max_model_len=256, speculative_config=drafter)
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=40))
    for chat, result in zip(chats, results, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
        [done] = result.outputs
        assert result.prompt_token_ids + done.token_ids == expected
        assert done.text == tokenizer.decode(done.token_ids, skip_special_tokens=True)
        assert done.stats.mean_accepted_length > 1.5
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}
