"""The GPU's programs give the text and the drafts of the CPU's. Without a GPU, kernels are interpreted."""

from pathlib import Path

import exactness
import families
import numpy as np
import pretend
import pytest
import tiny
import torch
import transformers
from own_drafters import with_assistant, with_mtp

import specjax
from specjax import SamplingParams, SpeculationStats
from specjax.engine.draft_length.costs import Costs

pytestmark = [pytest.mark.rocm, pytest.mark.usefixtures("one_bucket")]
PROMPTS = [tiny.ids(prompt) for prompt in exactness.PROMPTS]
PARAMS = [params.model_copy(update={"max_tokens": 24}) for params in exactness.PARAMS]
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16}


def total(results):
    return SpeculationStats.total(result.outputs[0].stats for result in results)


def assert_same_rounds(gpu, cpu):
    (drafts, results), (expected_drafts, expected) = (
        exactness.drafts_and_results(llm, PROMPTS, PARAMS) for llm in (gpu, cpu)
    )
    exactness.assert_alike(results, expected)
    assert drafts == expected_drafts and len(set(map(tuple, drafts))) > 5
    assert not gpu._loaded.layout.ops.dropped


def set_costs(llm, costs):
    """So that automatic N does not depend on the clock. `costs()` gives those of the next round."""
    draft_length = llm._engine.draft_length
    draft_length.costs = costs()
    draft_length.learn_timing = lambda timing: setattr(draft_length, "costs", costs())


@pytest.mark.parametrize(
    ("drafter", "card"),
    [("near", "r9700"), ("ngram", "mi300x"), ("eagle3", "mi355x"), ("dflash", "mi300x"), ("dspark", "r9700")],
)
def test_each_drafter_with_each_kind_of_request(llms, drafter, card):
    assert_same_rounds(llms(drafter, card=card, **SMALL), llms(drafter, **SMALL))


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5-moe",
        pytest.param("deepseek", marks=pytest.mark.slow),
        pytest.param("gemma4-moe", marks=pytest.mark.slow),
        pytest.param("minimax", marks=pytest.mark.slow),
    ],
)
def test_each_family_with_its_own_drafter(name, tmp_path):
    if name == "minimax":
        target = families.save_release(name, families.build(name), tmp_path)
        config = {"method": "ngram", "prompt_lookup_min": 1}
    elif name == "gemma4-moe":
        target, config = with_assistant(name, tmp_path, True)[0], {"model": tmp_path / "assistant"}
    else:
        target, config = with_mtp(name, tmp_path)[0], {"method": "mtp"}
    settings = SMALL | {"dtype": "float32", "speculative_config": config | {"num_speculative_tokens": 3}}
    assert_same_rounds(pretend.llm("mi300x", target, **settings), pretend.llm(None, target, **settings))


@pytest.mark.parametrize("drafter", ["self", "dspark"])
def test_automatic_n_leaves_the_text_alone(llms, drafter):
    """Costs change at random, so that it drafts little, much and nothing by turns."""
    llm, rng = (
        llms(drafter, "auto", {"enable_lookup": drafter != "self"}, "mi300x", **SMALL),
        np.random.default_rng(0),
    )
    choices = [Costs(rng.choice([0.5, 200]), rng.choice([0.01, 1]), True) for _ in range(40)]
    turns = iter(np.repeat(np.arange(40), 10))
    set_costs(llm, lambda: choices[next(turns)])
    for _ in ("cold", "with earlier replies to look up"):
        results = llm.generate(PROMPTS, PARAMS)
        exactness.assert_alike(results, llms(**SMALL).generate(PROMPTS, PARAMS), stats=False)
    stats = total(results)
    assert stats.num_accepted_tokens > 20
    # A draft model that sat out some rounds has caught up on each position that it missed.
    assert drafter != "self" or stats.num_accepted_tokens == stats.num_draft_tokens


@pytest.mark.slow
def test_real_weights_with_the_example_drafter_and_automatic_n():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    drafter = Path(__file__).parents[2] / "examples" / "drafters" / "smollm2-135m-eagle3"
    chat = [
        {
            "role": "user",
            "content": "Write a Python function that returns the second largest number in a list.",
        }
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    greedy = SamplingParams(temperature=0, max_tokens=28)
    sampled = SamplingParams(temperature=0.6, top_p=0.95, top_k=20, seed=3, max_tokens=28)
    settings = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 128}

    llm = pretend.llm("mi300x", model, speculative_config={"model": drafter}, **settings)
    assert llm._loaded.layout.policy.automatic
    set_costs(llm, lambda: Costs(200, 0.05, True))
    first, second = (tiny.complete(llm, prompt, params) for params in (greedy, sampled))

    expected = tiny.oracle(model).generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=28)
    assert first.token_ids == expected[0, len(prompt) :].tolist()
    reference = specjax.LLM(model, kernels="reference", **settings)
    assert second.token_ids == tiny.complete(reference, prompt, sampled).token_ids != first.token_ids
    assert min(first.stats.mean_accepted_length, second.stats.mean_accepted_length) > 1.5
    assert not llm._loaded.layout.ops.dropped
