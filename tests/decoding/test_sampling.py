"""The sampling pipeline and logprobs, against transformers' logits."""

import numpy as np
import pytest
import scripted
import tiny
import torch

from specjax import SamplingParams

PROMPT = tiny.random_tokens(9)


def greedy_by_hand(
    oracle, count, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, logit_bias=None
):
    output = []
    for _ in range(count):
        logits = tiny.logits_of(oracle, PROMPT + output)[-1]
        for token, bias in (logit_bias or {}).items():
            logits[token] += bias
        for token in set(PROMPT + output):
            logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        for token in set(output):
            logits[token] -= frequency_penalty * output.count(token) + presence_penalty
        output.append(int(logits.argmax()))
    return output


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": 1.5},
        {"presence_penalty": 1.9},
        {"presence_penalty": -2.0, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_penalties_count_the_earlier_drafts_of_a_block(llms, oracle, settings):
    bias = {10: 8.0, 11: 8.0, 12: 7.0, PROMPT[0]: 7.0}  # Few candidates, so tokens repeat within a block.
    expected = greedy_by_hand(oracle, 33, logit_bias=bias, **settings)
    assert expected != greedy_by_hand(oracle, 33, logit_bias=bias)
    llm = llms("scripted", 7)
    scripted.follow(llm, PROMPT + expected, 7)
    params = SamplingParams(temperature=0, max_tokens=33, ignore_eos=True, logit_bias=bias, **settings)
    done = tiny.complete(llm, PROMPT, params)
    assert done.token_ids == tiny.complete(llms(), PROMPT, params).token_ids == expected
    assert done.stats.num_accepted_tokens_per_pos == (4,) * 7


@pytest.mark.parametrize("drafter", [None, "near"])
def test_logprobs_are_those_of_the_raw_logits(llms, oracle, drafter):
    prompt = tiny.random_tokens(90)
    params = SamplingParams(
        temperature=1.5,
        seed=0,
        repetition_penalty=1.4,
        max_tokens=20,
        ignore_eos=True,
        logprobs=3,
        prompt_logprobs=3,
    )
    llm = llms(drafter, max_num_batched_tokens=128)  # More than its rows of logits, so the prompt is split.
    llm.generate(tiny.ids(prompt), SamplingParams())  # A prefix hit would leave no logits to score.
    _, result, _ = llm.generate([tiny.ids(prompt[:50]), tiny.ids(prompt), tiny.ids(prompt[:7])], params)
    [done] = result.outputs
    text = prompt + done.token_ids
    expected = torch.tensor(tiny.logits_of(oracle, text[:-1])).log_softmax(1).numpy()
    assert result.prompt_logprobs[0] is None
    for token, options, row in zip(
        text[1:], result.prompt_logprobs[1:] + done.logprobs, expected, strict=True
    ):
        order = np.argsort(-row).tolist()
        assert list(options) == list(dict.fromkeys([token, *order[:3]]))
        for candidate, entry in options.items():
            assert entry.logprob == pytest.approx(row[candidate], abs=1e-4)
            assert entry.rank == order.index(candidate) + 1
    assert done.cumulative_logprob == pytest.approx(
        expected[np.arange(89, 109), done.token_ids].sum(), abs=1e-3
    )


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}], ids=str)
def test_a_filter_that_keeps_one_token_is_greedy(llms, oracle, settings):
    params = SamplingParams(temperature=2, max_tokens=12, ignore_eos=True, **settings)
    assert tiny.complete(llms("near"), PROMPT, params).token_ids == greedy_by_hand(oracle, 12)


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 1e300}, {"repetition_penalty": 1e-300}, {"top_k": 10**12}, {"seed": -(10**30)}],
    ids=str,
)
def test_extreme_values_still_match_plain_decoding(llms, settings):
    params = SamplingParams(**{"seed": 1, "max_tokens": 12, "ignore_eos": True} | settings)
    tokens = tiny.complete(llms("near"), PROMPT, params).token_ids
    assert tokens == tiny.complete(llms(), PROMPT, params).token_ids
    assert any(tokens)
