"""Quantised releases stay packed on several devices, and give the probabilities of one."""

import numpy as np
import pytest
import quantisers
import tiny

import specjax
from specjax import SamplingParams


@pytest.mark.parametrize(
    ("method", "settings", "format"),
    [
        ("gptq", {"bits": 4, "group_size": 128, "desc_act": True}, "uint4"),
        pytest.param("awq", {"bits": 4, "group_size": 128}, "uint4", marks=pytest.mark.slow),
        pytest.param("modelopt", {"quant_algo": "NVFP4"}, "nvfp4", marks=pytest.mark.slow),
    ],
)
def test_shares_that_cut_through_groups(method, settings, format, tmp_path):
    source = tiny.save_model(tmp_path / "source", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    folder, expanded = quantisers.with_random_codes(source, tmp_path / "packed", method, **settings)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "tensor_parallel_size": 4}
    llm, prompt = specjax.LLM(folder, dtype="float32", kernels="reference", **sizes), tiny.random_tokens(7)
    assert llm._loaded.models.target.layers[0].mlp.down_proj.weight.get_value().format == format
    [best] = tiny.complete(llm, prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=5)).logprobs
    logits = tiny.logits_of(tiny.oracle(expanded), prompt)[-1]
    expected = (logits - np.logaddexp.reduce(logits))[list(best)]
    np.testing.assert_allclose([entry.logprob for entry in best.values()], expected, atol=1e-4)
