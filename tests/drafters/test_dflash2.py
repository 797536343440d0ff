"""DFlash 2's path, its sampling among candidates, and its loss. test_published.py checks its candidates."""

import functools
from dataclasses import replace

import exactness
import jax
import jax.numpy as jnp
import numpy as np
import pretend
import published
import pytest
import tiny
import torch
from published import ANCHORS, NUM_DRAFTS, PROMPT, REPLY_LENGTH, TEXT

import specjax
from specjax import CheckpointError, SamplingParams, SpeculationStats
from specjax.config import EngineConfig
from specjax.decoding.sampling import pick_draft
from specjax.drafters import Candidates, Draft
from specjax.drafters.dflash2 import selector_loss
from specjax.drafters.losses import Truth
from specjax.engine import load_model
from specjax.layers.dense import Texts
from specjax.layers.ragged import Ragged
from specjax_kernels import Backend, Filters, sample_among

pytestmark = pytest.mark.usefixtures("one_bucket")
GREEDY = SamplingParams(temperature=0, max_tokens=REPLY_LENGTH, ignore_eos=True)
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return published.save_guessable_target(tmp_path_factory.mktemp("guessable"))


@pytest.fixture(scope="module")
def engines(guessable, tmp_path_factory):
    @functools.cache
    def build(case="zlab-dflash2", num_drafts=NUM_DRAFTS, pallas=False):
        folder = published.save(case, tmp_path_factory.mktemp("drafter"))
        config = {"method": "dflash", "model": folder, "num_speculative_tokens": num_drafts}
        with pytest.MonkeyPatch.context() as patch:
            if pallas:
                pretend.use(patch, pretend.pallas())
            return specjax.LLM(guessable, speculative_config=config, **SIZES)

    return build


def blocks(llm, params, prompt=PROMPT):
    drafts, [result] = exactness.drafts_and_results(llm, tiny.ids(prompt), params)
    return [block for block in drafts if block], result.outputs[0]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("zlab-dflash2", {}),
        ("zlab-dflash2-three-taps-scales", {}),
        pytest.param("zlab-dflash2", {"pallas": True}, marks=pytest.mark.rocm),
    ],
)
def test_each_round_drafts_the_packages_path_and_accepts_as_much(engines, case, options):
    llm, lengths = engines(case, **options), published.recorded(f"{case}/lengths").tolist()
    drafts, _ = blocks(llm, GREEDY)
    whole = [block for block in drafts if len(block) == NUM_DRAFTS]
    # The package also drafts the last token of a reply, so it may have one whole block more.
    expected = published.recorded(f"{case}/rounds").tolist()
    assert whole in (expected, expected[:-1])
    llm.reset_prefix_cache()
    ours = [len(delta.token_ids) for delta in llm.stream(tiny.ids(PROMPT), GREEDY)]
    assert ours[1:][: len(whole)] == lengths[: len(whole)] and len(set(lengths[: len(whole)])) > 3


@exactness.ON_CPU_KERNELS
def test_with_automatic_n_the_text_is_that_of_plain_decoding(engines):
    llm = engines(num_drafts="auto")
    plain = [
        llm.generate(tiny.ids(prompt), params.model_copy(update={"max_speculative_tokens": 0}))[0]
        for prompt, params in exactness.JOBS
    ]
    llm.reset_prefix_cache()
    total = SpeculationStats.total(exactness.check_every_way(llm, exactness.essence(plain)))
    assert total.num_draft_tokens > 0


@pytest.mark.parametrize("method", ["coupled", "greedy", "probabilistic"])
def test_the_path_is_what_picking_from_whole_rows_gives_one_by_one(engines, method):
    """So the walk has the noise, the filters, the bias and the penalties that the target has."""
    llm, rng = engines(), np.random.default_rng(0)
    llm.generate([tiny.ids(prompt) for prompt in exactness.PROMPTS[:4]], exactness.PARAMS[2:])
    requests, layout = llm._engine.runner.state.requests, llm._loaded.layout
    layout = replace(layout, policy=layout.policy._replace(draft_method=method))
    rows, size = Ragged.pack(counts := jnp.array([9, 0, 3, 12]), 26), (4, 12)
    ids = jnp.array([np.r_[7, 8 + rng.permutation(tiny.VOCAB - 8)[:19]] for _ in range(26)])
    table = jnp.array(rng.normal(size=(tiny.VOCAB, tiny.VOCAB)), jnp.float32)
    probs = jnp.ones((*size, tiny.VOCAB)) if method == "probabilistic" else None
    blank = Draft(jnp.zeros(size, jnp.int32), counts, probs, jnp.ones(size), jnp.zeros(size, jnp.int32))
    pick = functools.partial(pick_draft, layout, requests, None)

    @jax.jit
    def next_try(draft):
        anchors = requests.tokens[jnp.arange(4), requests.length - 1]
        previous = jnp.column_stack([anchors, draft.tokens])[rows.slots, rows.offsets]
        is_candidate = (ids[..., None] == jnp.arange(tiny.VOCAB)).any(axis=1)
        return pick(blank, rows.offsets, jnp.where(is_candidate, table[previous], -jnp.inf), rows)

    expected = blank
    for _ in range(12):  # Each try settles one more position.
        expected = next_try(expected)
    candidates = Candidates(ids, jnp.ones(26), lambda previous: table[previous[..., None], ids[:, None]])
    ours = jax.jit(lambda: pick(blank, rows.offsets, candidates, rows))()
    np.testing.assert_array_equal(ours.tokens, expected.tokens)
    assert ours.counts.tolist() == counts.tolist() and len(np.unique(ours.tokens)) > 10
    if probs is not None:
        np.testing.assert_allclose(ours.probs, expected.probs, atol=1e-6)


def test_a_draft_ends_where_a_request_forbids_every_candidate(engines):
    llm = engines("zlab-dflash2-three-taps-scales")
    drafts, done = blocks(llm, GREEDY.model_copy(update={"allowed_token_ids": (11, 200)}))
    assert {token for block in drafts for token in block} == {11}
    assert min(map(len, drafts[:-NUM_DRAFTS])) < NUM_DRAFTS and len(done.token_ids) == REPLY_LENGTH


def test_sampling_among_candidates_is_sampling_with_the_others_banned():
    rng, rows = np.random.default_rng(0), 600
    ids = np.stack([rng.permutation(300)[:16] for _ in range(rows)])
    logits = rng.normal(size=ids.shape).astype(np.float32) * 2
    logits[:, 3] = -np.inf
    choices = [0, 0.5, 1, 2], [0, 0, 1, 5, 40], [1, 1, 0.9, 0.3], [0, 0, 0.2]
    filters = Filters(*(jnp.asarray(rng.choice(values, rows)) for values in choices))
    keys = rng.integers(0, 2**32, (rows, 2), dtype=np.uint32)
    whole = np.full((rows, 300), -np.inf, np.float32)
    np.put_along_axis(whole, ids, logits, axis=1)
    tokens, cutoffs = jax.jit(Backend.sample)(whole, filters, keys, live=rows)
    places, chances = jax.jit(sample_among)(logits, ids, filters, keys)
    np.testing.assert_array_equal(ids[np.arange(rows), places], tokens)
    np.testing.assert_array_equal(chances > 0, (logits >= cutoffs[:, None]) & np.isfinite(logits))
    assert (places != logits.argmax(axis=1)).sum() > 100


def test_the_selectors_loss_is_that_of_speculators(deep, tmp_path):
    config = {"model": published.save("speculators-dflash2", tmp_path)}
    target, drafter = load_model(
        EngineConfig(model=deep, speculative_config=config, dtype="float32", kernels="reference")
    ).models
    states = tiny.oracle(deep)(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    features = torch.cat([states[tap][0] for tap in drafter.taps], dim=1).numpy()
    texts = Texts(jnp.array(TEXT), jnp.arange(len(TEXT)), jnp.array(features), jnp.array(ANCHORS))

    @jax.jit
    def losses(tables, drafter):
        for index, guess in enumerate(guesses := drafter.unroll(tables, texts, NUM_DRAFTS)):
            label = texts.tokens[texts.anchors + index + 1, None]
            found = (guess.selection.ids == label).any(axis=1)
            guesses[index] = selector_loss(guess, Truth(None, label, None)), found
        return guesses

    ours, found = np.transpose(losses(target.tables, drafter), (1, 2, 0))
    np.testing.assert_allclose(ours, published.recorded("speculators-dflash2/selector loss"), atol=1e-4)
    assert found.any() and not found.all()


@pytest.mark.parametrize(
    ("case", "changes", "says"),
    [
        ("zlab-dflash2", {"architectures": ["DFlash2BeamDraftModel"]}, "DFlash2BeamDraftModel"),
        ("zlab-dflash2", {"architectures": ["DFlashLiLiCorrDraftModel"]}, "LiLiCorr"),
        ("zlab-dflash2", {"architectures": ["DFlashDraftModel"]}, "conv_kernel_size=2"),
        ("zlab-dflash2", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("zlab-dflash2", {"dflash_config": {"conv_group_size": 24}}, "24 does not divide"),
        ("zlab-dflash2", {"dflash_config": {"selector_rank": None}}, "selector_rank is missing"),
        ("zlab-dflash2", {"dflash_config": {"selector_top_k": 65}}, "selector_top_k=65"),
        ("speculators-dflash2", {"draft_vocab_size": 100}, "no draft_vocab_size below"),
    ],
)
def test_other_variants_are_refused_from_the_config(deep, tmp_path, case, changes, says):
    (published.save(case, tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=says):
        specjax.LLM(deep, speculative_config={"model": tmp_path})
