"""EAGLE-3, DFlash, DFlash 2 and DSpark in every publisher's layout, against that publisher's code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import published
import pytest
import tiny
import torch
from published import ANCHORS, DRAFT_IDS, NUM_DRAFTS, TEXT
from scipy.special import expit, log_softmax, softmax

import specjax
from specjax import SamplingParams
from specjax.bench.drafts import draft_logits
from specjax.config import EngineConfig
from specjax.drafters.tapped import Guess
from specjax.engine import load_model
from specjax.layers.dense import Texts
from specjax.layers.ragged import Ragged

CASES = list(published.cases())
ONE_OF_EACH = ["speculators-eagle3", "zlab", "deepspec-dspark-rnn"]


def load(target, drafter, spec=None, **settings):
    config = {"model": drafter, "num_speculative_tokens": NUM_DRAFTS} | (spec or {})
    return load_model(EngineConfig(model=target, speculative_config=config, dtype="float32", **settings))


def error_against(case, logits):
    expected = published.recorded(case)
    if expected.shape[2] < logits.shape[2]:
        assert np.isneginf(np.delete(logits, DRAFT_IDS, axis=2)).all()
        logits = logits[:, :, DRAFT_IDS]
    if "dflash2" in case:  # The candidates must be the same. One package gives only their probabilities.
        np.testing.assert_array_equal(outside := np.isneginf(expected), np.isneginf(logits))
        logits, expected = (np.where(outside, 0, log_softmax(x, axis=2)) for x in (logits, expected))
    return np.abs(logits[:, : expected.shape[1]] - expected).max()


def selected(guess):
    if guess.selection is None:
        return guess.logits
    ids, score = guess.selection
    return jnp.put_along_axis(jnp.full_like(guess.logits, -jnp.inf), ids, score(ids), 1, inplace=False)


def from_scratch(loaded, oracle):
    """Training's forward pass, over transformers' hidden states. Another text lies before ours."""
    drafter = loaded.models.drafter

    @functools.partial(jax.jit, static_argnums=2)
    def unroll(models, texts, num_drafts):
        guesses = models.drafter.unroll(models.target.tables, texts, num_drafts)
        rows = Ragged.pack(jnp.array([count := len(guesses[0].logits)]), count)
        return [Guess(models.drafter.widen(selected(guess), rows), guess.confidence) for guess in guesses]

    def run(text, anchors, num_drafts):
        states = oracle(torch.tensor([text]), output_hidden_states=True).hidden_states
        features = torch.cat([states[tap][0] for tap in drafter.taps], dim=1).numpy()
        before = 128 - len(text)
        texts = Texts(
            np.pad(text, (before, 0), "wrap").astype(np.int32),
            np.r_[:before, : len(text)].astype(np.int32),
            np.pad(features, ((before, 0), (0, 0)), "wrap"),
            np.array(anchors, np.int32) + before,
        )
        guesses = jax.device_get(unroll(loaded.models, texts, num_drafts))
        scores = [np.ones(len(anchors)) if g.confidence is None else expit(g.confidence) for g in guesses]
        return np.stack([guess.logits for guess in guesses], axis=1), np.stack(scores, axis=1)

    return run


@pytest.mark.parametrize("case", CASES)
def test_drafts_match_the_publishers_code(deep, case, tmp_path):
    logits, confidence = draft_logits(load(deep, published.save(case, tmp_path)), TEXT, ANCHORS)
    assert error_against(case, logits) < 1e-4
    if (expected := published.recorded(f"{case}/confidence")) is not None:
        np.testing.assert_allclose(confidence, expit(expected), atol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(("speculators", "zlab"))])
def test_the_training_pass_matches_the_publishers_code(deep, case, tmp_path):
    loaded = load(deep, published.save(case, tmp_path), kernels="reference")
    assert error_against(case, from_scratch(loaded, tiny.oracle(deep))(TEXT, ANCHORS, NUM_DRAFTS)[0]) < 1e-4


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_taps_that_are_off_by_one_do_not_match(deep, case, shift, tmp_path):
    loaded = load(deep, published.save(case, tmp_path))
    loaded.models.drafter.taps = tuple(tap + shift for tap in loaded.models.drafter.taps)
    assert error_against(case, draft_logits(loaded, TEXT, ANCHORS)[0]) > 0.1


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        *[(case, "auto") for case in ONE_OF_EACH],
        pytest.param("speculators-eagle3-fc-norm-two-layers", "reference", marks=pytest.mark.slow),
        ("speculators-eagle3-window", "auto"),
        pytest.param("speculators-dflash2", "auto", marks=pytest.mark.slow),
        pytest.param("zlab-default-taps-window", "reference", marks=pytest.mark.slow),
    ],
)
def test_drafts_after_any_history_equal_drafts_from_scratch(
    deep, case, kernels, tmp_path, one_bucket, monkeypatch
):
    """Through rejections, chunked prefill, prefix hits, preemption, short drafts and rounds without any."""
    config = {
        "model": published.save(case, tmp_path),
        "num_speculative_tokens": 3,
        "draft_sample_method": "probabilistic",
    }
    sizes = {
        "max_num_seqs": 3,
        "max_num_batched_tokens": 20,
        "num_gpu_blocks_override": 8,
        "max_model_len": 96,
    }
    llm = specjax.LLM(deep, speculative_config=config, dtype="float32", kernels=kernels, **sizes)
    engine, expect, rng = llm._engine, from_scratch(llm._loaded, tiny.oracle(deep)), np.random.default_rng(0)
    run, checked, scores = engine.runner.run, [], {}

    def run_and_check(plan, *sizes):
        plan.max_drafts[:] = rng.choice([0, 1, 3, 3, 3], len(plan.max_drafts))
        report = jax.device_get(run(plan, *sizes))
        for slot in np.flatnonzero(report.verified):
            np.testing.assert_allclose(report.confidence[slot, : len(scores[slot])], scores[slot], atol=1e-4)
        state = engine.runner.state
        requests, draft, wanted = jax.device_get((state.requests, state.draft, state.wanted))
        for slot in np.flatnonzero(wanted):
            length, count = requests.length[slot], int(draft.counts[slot])
            text = [*requests.tokens[slot, :length].tolist(), *draft.tokens[slot, :count].tolist()]
            [logits], [scores[slot]] = expect(text, [length - 1], count)
            np.testing.assert_allclose(
                draft.probs[slot, :count], softmax(logits / 2, axis=1), rtol=1e-3, atol=1e-9
            )
            checked.append((int(report.verified[slot]), int(report.accepted[slot])))
        return report

    monkeypatch.setattr(engine.runner, "run", run_and_check)
    # The third diverges from the first just after a page, which a drafter that looks ahead cannot share.
    stem = tiny.random_tokens(45)
    prompts = [tiny.ids(p) for p in (stem, stem[:1], [*stem[:32], 7, 8], stem[:33], stem[:17], stem[5:])]
    params = [SamplingParams(temperature=2, seed=seed, max_tokens=36, ignore_eos=True) for seed in range(6)]
    results = (
        llm.generate(prompts[0], params[0])
        + llm.generate(prompts[2], params[2])
        + llm.generate(prompts, params)
    )
    assert results[1].num_cached_tokens == (16 if "eagle3" in case else 32)
    assert {(0, 0), (1, 0), (1, 1), (3, 0), (3, 1), (3, 2)} <= set(checked)
    assert engine.scheduler.num_preemptions > 0
    tiny.assert_all_returned(llm)


def test_norm_output_means_the_same_beside_midlayer_names(deep, tmp_path):
    """The next step gets the normed state. The head sees the norm either way."""
    case = "specforge-eagle3"
    renamed = {name.replace("midlayer", "layers.0"): x for name, x in published.tensors_of(case).items()}

    def logits(tensors, norm_output):
        folder = published.save(case, tmp_path, tensors, norm_output=norm_output)
        return draft_logits(load(deep, folder), TEXT, ANCHORS)[0]

    normed, plain = logits(None, True), logits(None, False)
    np.testing.assert_array_equal(normed, logits(renamed, True))
    np.testing.assert_array_equal(normed[:, 0], plain[:, 0])
    assert error_against(case, plain) < 1e-4 and error_against(case, normed) > 0.1


def test_a_mask_embedding_file_replaces_the_mask_tokens_row(deep, tmp_path):
    folder = published.save("zlab", tmp_path, dflash_config={"mask_token_id": 200})
    assert error_against("zlab", draft_logits(load(deep, folder), TEXT, ANCHORS)[0]) > 0.1
    row = tiny.oracle(deep).model.embed_tokens.weight[3]
    torch.save({"mask_token_id": 200, "embedding": row}, folder / "mask_embedding.pt")
    assert error_against("zlab", draft_logits(load(deep, folder), TEXT, ANCHORS)[0]) < 1e-4


def test_dspark_draft_topk_keeps_the_best_of_the_unbiased_logits(deep, tmp_path):
    case = "deepspec-dspark-vanilla"
    tensors = published.tensors_of(case)
    logits, _ = draft_logits(
        load(deep, published.save(case, tmp_path), {"dspark_draft_topk": 5}), TEXT, ANCHORS
    )
    previous = np.array([TEXT[anchor : anchor + NUM_DRAFTS] for anchor in ANCHORS])
    full = published.recorded(case)
    base = (
        full - tensors["markov_head.markov_w1.weight"][previous] @ tensors["markov_head.markov_w2.weight"].T
    )
    np.testing.assert_allclose(
        logits, np.where(base >= np.sort(base)[..., -5, None], full, -np.inf), atol=1e-4
    )
