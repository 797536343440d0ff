"""The drafts themselves. A wrong drafter would still give the right text."""

import numpy as np
import pytest
import scripted
import tiny

from specjax import SamplingParams, SpeculationStats

GREEDY = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)


def replay(text, start, num_drafts, drafts_at):
    """The statistics of drafting `text` from `start` on, with `drafts_at(length)` made from scratch."""
    length, rounds = start + 1, []
    while length < len(text):
        drafts = list(drafts_at(length))[: min(num_drafts, len(text) - length - 1)]
        accepted = next((i for i, token in enumerate(drafts) if token != text[length + i]), len(drafts))
        if drafts:
            rounds.append(
                SpeculationStats(1, len(drafts), tuple(int(i < accepted) for i in range(num_drafts)))
            )
        length += accepted + 1
    return SpeculationStats.total(rounds)


@pytest.mark.parametrize("num_drafts", [1, 3, 7])
def test_draft_model_drafts_what_transformers_would(llms, near, num_drafts):
    llm, drafter = llms("near", num_drafts), tiny.oracle(near)
    prompts = [tiny.random_tokens(70)[:length] for length in (1, 32, 33, 70, 65)]
    for _ in ("cold", "warm"):
        results = llm.generate([tiny.ids(prompt) for prompt in prompts], GREEDY)
        for prompt, result in zip(prompts, results, strict=True):
            [done] = result.outputs
            text = prompt + done.token_ids
            guesses = tiny.logits_of(drafter, text).argmax(1)  # Right for as long as the drafts are.
            assert done.stats == replay(
                text, len(prompt), num_drafts, lambda n, guesses=guesses: guesses[n - 1 :]
            )
            assert 0 < done.stats.num_accepted_tokens < done.stats.num_draft_tokens
    assert [result.num_cached_tokens for result in results] == [0, 16, 32, 64, 64]


@pytest.mark.parametrize("method", ["coupled", "probabilistic"])
def test_a_model_drafting_for_itself_is_always_right(llms, method):
    """So the drafter has the target's noise, settings and context, through prefix hits and preemption."""
    llm = llms("self", spec={"draft_sample_method": method}, num_gpu_blocks_override=9)
    settings = {"top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {9: 4.0}}
    params = [SamplingParams(seed=seed, max_tokens=60, ignore_eos=True, **settings) for seed in range(6)]
    results = llm.generate([tiny.ids(tiny.random_tokens(40)[: 20 + 4 * i]) for i in range(6)], params)
    stats = SpeculationStats.total(result.outputs[0].stats for result in results)
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 200
    assert llm._engine.scheduler.num_preemptions > 0
    assert any(result.num_cached_tokens for result in results)


def test_a_second_turn_resumes_the_drafter_from_generated_pages(llms):
    llm, prompt = llms("self"), tiny.random_tokens(14)
    first = tiny.complete(llm, prompt, GREEDY)
    [second] = llm.generate(tiny.ids([*prompt, *first.token_ids, 5, 6]), GREEDY)
    assert second.num_cached_tokens == 48
    assert second.outputs[0].stats.num_accepted_tokens == second.outputs[0].stats.num_draft_tokens > 30


def test_shared_noise_is_accepted_more_often_than_greedy_drafts(llms):
    def length(method):
        params = SamplingParams(n=8, seed=0, max_tokens=60, ignore_eos=True)
        [result] = llms("near", spec=method).generate(tiny.ids([5]), params)
        return SpeculationStats.total(done.stats for done in result.outputs).mean_accepted_length

    assert length(None) > 1.5 * length({"draft_sample_method": "greedy"})


def look_up(text, shortest, longest, count):
    for size in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * count)[:count]
    return []


@pytest.mark.parametrize(("shortest", "longest", "window"), [(1, 3, 2048), (3, 5, 16)])
def test_ngram_follows_the_latest_of_the_longest_matches(llms, monkeypatch, shortest, longest, window):
    monkeypatch.setattr("specjax_kernels.reference.lookup._WINDOW", window)
    llm = llms("ngram", spec={"prompt_lookup_min": shortest, "prompt_lookup_max": longest})
    prompts = [np.random.default_rng(n).integers(0, 3, n).tolist() for n in (1, 2, 9, 30, 70)]
    params = SamplingParams(seed=0, max_tokens=50, ignore_eos=True, logit_bias=dict.fromkeys(range(3), 30))
    for prompt, result in zip(prompts, llm.generate([tiny.ids(p) for p in prompts], params), strict=True):
        text = prompt + result.outputs[0].token_ids
        expected = replay(text, len(prompt), 3, lambda n, text=text: look_up(text[:n], shortest, longest, 3))
        assert result.outputs[0].stats == expected
        assert expected.num_accepted_tokens > 0


@pytest.mark.parametrize("right", range(4))
def test_statistics_and_taps_follow_the_accepted_prefix(llms, oracle, right):
    llm, prompt = llms("scripted"), tiny.random_tokens(45)
    params = SamplingParams(temperature=0, max_tokens=13, ignore_eos=True)
    text = prompt + tiny.complete(llms(), prompt, params).token_ids
    scripted.follow(llm, text, right)
    stats = tiny.complete(llm, prompt, params).stats
    assert stats.mean_accepted_length == 1 + right
    assert stats.per_position_acceptance_rate == [float(i < right) for i in range(3)]
    embedded = oracle.model.embed_tokens.weight[text[:-1]].sum(0).numpy()
    assert np.isclose(llm._engine.runner.state.memory.carry, embedded, atol=1e-4).all(axis=1).any()


def test_the_drafter_takes_the_targets_quantization_unless_it_has_its_own(llms):
    def formats(**spec):
        models = llms("near", spec=spec, quantization="int8")._loaded.models
        return [
            m.layers[0].mlp.down_proj.weight.get_value().format for m in (models.target, models.drafter.model)
        ]

    assert formats() == ["int8", "int8"]
    assert formats(quantization="mxfp4") == ["int8", "mxfp4"]
    assert formats(quantization=None) == ["int8", "float32"]
