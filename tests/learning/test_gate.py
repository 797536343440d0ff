"""The comparison that decides a swap."""

import numpy as np
import pretend
import published
import pytest
import tiny
import traffic

from specjax.learning import capture
from specjax.learning.gate import Counts, Replay, is_better


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return published.save_guessable_target(tmp_path_factory.mktemp("guessable"))


def replayed_and_served(llm, results):
    corpus, models = traffic.stored(llm), llm._loaded.models
    counts = Replay(llm._loaded.layout, models.target.tables, corpus).count(models.drafter)
    replies = [tuple(answer.tokens[answer.top_probs[:, 0] > 0]) for answer in corpus]
    served = [(tuple(x.token_ids), x.stats.num_drafts, x.stats.num_accepted_tokens) for x in results]
    return sorted(zip(replies, *counts, strict=True)), sorted(served)


@pytest.mark.parametrize(
    "case", ["speculators-eagle3-window", "zlab-scales-last-layer", "speculators-dspark-rnn", "zlab-dflash2"]
)
def test_a_replay_accepts_exactly_what_the_engine_accepted(guessable, tmp_path, one_bucket, case):
    llm = traffic.start(guessable, published.save(case, tmp_path / "drafter"), tmp_path / "dir")
    kinds = [{"temperature": 2}, {"temperature": 2, "top_k": 150}, {"temperature": 1.8, "top_p": 0.97}]
    given = [traffic.params(seed, max_tokens=40 + seed, **kinds[seed % 3]) for seed in range(11)]
    prompts = [tiny.ids(tiny.random_tokens(5 + 6 * seed, seed)) for seed in range(11)]
    ours, theirs = replayed_and_served(llm, [x.outputs[0] for x in llm.generate(prompts, given)])
    assert ours == theirs and sum(accepted for *_, accepted in ours) > 5


def test_an_answer_without_its_start_is_replayed_with_the_noise_of_its_true_positions(
    deep, tmp_path, one_bucket, monkeypatch
):
    monkeypatch.setattr(capture, "_MAX_PROMPT_ROWS", 30)  # More than the drafter's window.
    llm = traffic.start(
        deep, published.save("speculators-eagle3-window", tmp_path / "drafter"), tmp_path / "dir"
    )
    prompts = [tiny.ids(tiny.random_tokens(61, seed)) for seed in range(6)]
    results = llm.generate(prompts, [traffic.params(seed, temperature=2, max_tokens=40) for seed in range(6)])
    ours, theirs = replayed_and_served(llm, [x.outputs[0] for x in results])
    assert ours == theirs and sum(accepted for *_, accepted in ours) > 20


@pytest.mark.rocm
def test_capture_and_replay_agree_on_a_gpus_programs_and_kernels(deep, tmp_path, one_bucket, monkeypatch):
    pretend.use(monkeypatch, pretend.pallas())
    llm = traffic.start(deep, published.save("speculators-eagle3", tmp_path / "drafter"), tmp_path / "dir")
    ours, theirs = replayed_and_served(llm, traffic.serve(llm, 4, temperature=2))
    assert ours == theirs and sum(accepted for *_, accepted in ours) > 5


def counts(rng, chances):
    """Answers of 200 tokens, in which each token is an accepted draft by its answer's chance."""
    accepted = rng.binomial(200, chances)
    return Counts(200 - accepted, accepted)


@pytest.mark.parametrize(("change", "fewest", "most"), [(-0.05, 0, 0), (0, 0, 8), (0.05, 395, 400)])
def test_noise_seldom_passes_and_a_real_gain_does(change, fewest, most):
    rng, passed = np.random.default_rng(0), 0
    for _ in range(400):
        chances = rng.uniform(0.2, 0.7, 32)
        passed += is_better(counts(rng, chances), counts(rng, chances + change), np.arange(32))
    assert fewest <= passed <= most


def test_copies_of_one_prompt_count_once_and_a_tiny_gain_is_not_enough():
    before = Counts(np.full(40, 100), np.full(40, 100))
    gains = np.repeat([20, 0], [37, 3])
    after = Counts(before.drafts - gains, before.accepted + gains)
    assert is_better(before, after, np.arange(40))
    assert not is_better(before, after, np.arange(40).clip(36))
    assert not is_better(before, after, np.zeros(40))
    assert not is_better(before, Counts(before.drafts, before.accepted + 1), np.arange(40))
