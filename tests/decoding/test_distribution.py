"""Sampled texts occur as often as transformers says they should, under each acceptance rule."""

import itertools

import jax.numpy as jnp
import numpy as np
import pretend
import pytest
import tiny
import torch
from scipy import stats

import specjax
from specjax.decoding import acceptance
from specjax.engine.draft_length.costs import Costs

pytestmark = pytest.mark.usefixtures("one_bucket")
VOCAB, LENGTH, SAMPLES, TEMPERATURE = 4, 5, 6000, 1.6
PROMPT = [3, 1, 0, 2, 3, 1]
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2, "model": None}
RULES = {
    "coupled": {},
    "greedy": {"draft_sample_method": "greedy"},
    "standard": {"draft_sample_method": "probabilistic"},
    "block": {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"},
    "ngram": NGRAM,
    "standard-automatic": {"draft_sample_method": "probabilistic", "num_speculative_tokens": "auto"},
}
RULES["block-automatic"] = RULES["block"] | RULES["standard-automatic"]
SLOW = {"greedy", "ngram", "block"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [
        tiny.save_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB, noise=noise) for noise in (0, 0.7)
    ]


@pytest.fixture(scope="module")
def expected(models):
    return probabilities(models[0])


def probabilities(model):
    """The probability of every text, with a frequency penalty and the least likely token cut by top_k."""
    texts = torch.tensor([PROMPT + list(text) for text in itertools.product(range(VOCAB), repeat=LENGTH)])
    logits = tiny.oracle(model)(texts).logits[:, len(PROMPT) - 1 : -1].double()
    chosen = torch.nn.functional.one_hot(texts[:, len(PROMPT) :])
    logits -= 0.3 * (chosen.cumsum(1) - chosen)
    logits[logits == logits.min(2, keepdim=True).values] = -torch.inf
    return ((logits / TEMPERATURE).softmax(2) * chosen).sum(2).prod(1).numpy()


def sample(models, rule, card=None, count=SAMPLES, **settings):
    config = {"model": models[1], "num_speculative_tokens": 3} | RULES[rule]
    settings = {"dtype": "float32", "max_num_seqs": 32, "max_model_len": 16} | settings
    llm = pretend.llm(card, models[0], speculative_config=config, **settings)
    if llm._loaded.layout.policy.automatic:  # With these costs, many drafts are verified and many are not.
        draft_length = llm._engine.draft_length
        draft_length.costs, draft_length.learn_timing = Costs(100, 0.01, True), lambda timing: None
    params = specjax.SamplingParams(
        n=count,
        seed=0,
        temperature=TEMPERATURE,
        top_k=3,
        frequency_penalty=0.3,
        max_tokens=LENGTH,
        ignore_eos=True,
    )
    return llm.generate(tiny.ids(PROMPT), params)[0].outputs


def fit(outputs, expected, length=LENGTH):
    """The p-value of a chi-squared test of the texts' beginnings, with the rare ones pooled."""
    expected = expected.reshape(VOCAB**length, -1).sum(axis=1)
    texts = np.ravel_multi_index(np.array([done.token_ids[:length] for done in outputs]).T, [VOCAB] * length)
    counts, wanted = np.bincount(texts, minlength=len(expected)), expected * len(outputs)
    if counts[wanted == 0].any():
        return 0.0
    common = wanted >= 5
    return stats.chisquare(*([*x[common], x[~common].sum()] for x in (counts, wanted))).pvalue


def assert_some_drafts_pass_and_some_fail(outputs):
    total = specjax.SpeculationStats.total(done.stats for done in outputs)
    assert 0.1 < total.num_accepted_tokens / total.num_draft_tokens < 0.9
    assert total.per_position_acceptance_rate[2] > 0


@pytest.mark.parametrize("rule", [pytest.param(r, marks=[pytest.mark.slow] * (r in SLOW)) for r in RULES])
def test_frequencies_fit_the_target(models, expected, rule):
    outputs = sample(models, rule)
    assert fit(outputs, expected) > 1e-3
    assert_some_drafts_pass_and_some_fail(outputs)


@pytest.mark.rocm
@pytest.mark.parametrize("rule", ["coupled", pytest.param("block-automatic", marks=pytest.mark.slow)])
def test_frequencies_fit_on_the_gpus_kernels(models, expected, rule):
    """Interpreted kernels allow few samples, so the first three tokens are counted."""
    outputs = sample(models, rule, "mi300x", count=500, max_num_seqs=4, max_num_batched_tokens=16)
    assert fit(outputs, expected, length=3) > 1e-3
    assert fit(outputs, probabilities(models[1]), length=3) < 1e-6  # The drafter's own would not pass.
    assert_some_drafts_pass_and_some_fail(outputs)


def trust_the_first_draft(chosen, drafts, drafted, match=acceptance.match):
    return match(chosen.at[:, 0].set(jnp.where(drafted[:, 0], drafts[:, 0], chosen[:, 0])), drafts, drafted)


def lenient_coin(keys, counter, uniform=acceptance.uniform):
    return 0.7 * uniform(keys, counter)


@pytest.mark.parametrize(
    ("rule", "name", "broken"),
    [
        ("coupled", "match", trust_the_first_draft),
        ("standard", "residual", lambda p, q: p),
        pytest.param("block", "residual", lambda p, q: p, marks=pytest.mark.slow),
        pytest.param("standard", "uniform", lenient_coin, marks=pytest.mark.slow),
        ("block", "uniform", lenient_coin),
    ],
)
def test_a_broken_rule_does_not_fit(models, expected, monkeypatch, rule, name, broken):
    monkeypatch.setattr(acceptance, name, broken)
    assert fit(sample(models, rule), expected) < 1e-6
