"""What is captured, against transformers, and the bounds within which capture stays."""

import shutil
import threading
from types import SimpleNamespace

import numpy as np
import published
import pytest
import tiny
import torch
import traffic
from served import wait_for

import specjax
from specjax.decoding.plan import Plan
from specjax.engine.draft_length import automatic
from specjax.engine.draft_length.fixed import Decision
from specjax.learning import capture, store

TAPS = [0, 1, 2]


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    taps = {"eagle_aux_hidden_state_layer_ids": TAPS}
    return published.save("speculators-eagle3", tmp_path_factory.mktemp("drafter"), **taps)


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return published.save_guessable_target(tmp_path_factory.mktemp("guessable"))


@pytest.fixture
def llm(target, drafter, tmp_path, one_bucket):
    return traffic.start(target, drafter, tmp_path / "dir")


def assert_as_in_transformers(oracle, answer, text, prompt_length, taps=TAPS, first=0):
    """`answer` has the rows of `text` from `first` on."""
    rows = slice(first, first + len(answer.tokens))
    assert answer.tokens.tolist() == text[rows]
    unnormed = []
    with torch.no_grad(), oracle.model.norm.register_forward_pre_hook(lambda _, x: unnormed.extend(x)):
        out = oracle(torch.tensor([text]), output_hidden_states=True)
    by_tap = [*out.hidden_states[:-1], *unnormed, out.hidden_states[-1]]  # Tap -1 is after the final norm.
    states = np.concatenate([by_tap[tap][0] for tap in taps], axis=1)[rows]
    np.testing.assert_allclose(answer.features[:-1], states[:-1], rtol=2e-3, atol=2e-3)
    probs, reply = out.logits[0].softmax(-1).roll(1, 0).numpy()[rows], slice(prompt_length - first, None)
    np.testing.assert_allclose(answer.top_probs[reply], -np.sort(-probs[reply])[:, :20], atol=1e-3)
    of_ids = np.take_along_axis(probs, answer.top_ids, axis=1)
    np.testing.assert_allclose(answer.top_probs[reply], of_ids[reply], atol=1e-3)
    assert not answer.top_probs[: reply.start].any() and not answer.features[-1].any()


def check_all(llm, oracle, results, taps=TAPS):
    answers = {tuple(answer.tokens): answer for answer in traffic.stored(llm)}
    texts = {(*x.prompt_token_ids, *y.token_ids): len(x.prompt_token_ids) for x in results for y in x.outputs}
    assert answers.keys() == texts.keys()
    for text, prompt_length in texts.items():
        assert_as_in_transformers(oracle, answers[text], list(text), prompt_length, taps)


@pytest.mark.parametrize("num_drafts", ["auto", 3])
def test_answers_are_whole_through_chunks_prefix_hits_and_preemption(
    target, drafter, oracle, tmp_path, one_bucket, num_drafts
):
    sizes = {"num_gpu_blocks_override": 14, "max_model_len": 112}
    llm = traffic.start(target, drafter, tmp_path, {"num_speculative_tokens": num_drafts}, **sizes)
    shared = tiny.random_tokens(40)
    results = llm.generate(tiny.ids(shared), traffic.params(0))
    prompts = [tiny.ids(shared + tiny.random_tokens(3 + seed, seed)) for seed in range(1, 7)]
    # The target's distribution is kept as it is before temperature and penalties.
    others = [{}, {"n": 2}, {"logprobs": 2}, {"repetition_penalty": 2}, {"temperature": 0}, {"top_k": 3}]
    given = [traffic.params(seed, max_tokens=50, **changes) for seed, changes in enumerate(others)]
    results += llm.generate(prompts, given)
    assert llm._engine.scheduler.num_preemptions and results[1].num_cached_tokens == 32
    check_all(llm, oracle, results)


def test_accepted_drafts_are_kept_and_a_last_tap_is_normed_as_its_drafter_reads_it(
    guessable, tmp_path, one_bucket
):
    drafter = published.save("zlab-scales-last-layer", tmp_path / "drafter")
    llm = traffic.start(guessable, drafter, tmp_path / "dir", {"num_speculative_tokens": "auto"})
    results = llm.generate([tiny.ids(ids) for ids in traffic.prompts(4)], traffic.params(0, temperature=0))
    assert sum(result.outputs[0].stats.num_accepted_tokens for result in results) > 10
    taps = llm._loaded.models.drafter.taps
    assert published.LAYERS in taps
    check_all(llm, tiny.oracle(guessable), results, [-1 if tap == published.LAYERS else tap for tap in taps])


def test_rounds_without_drafts_are_captured_too(target, drafter, oracle, tmp_path, one_bucket, monkeypatch):
    monkeypatch.setattr(automatic.AutomaticDraftLength, "decide", lambda *_: Decision({}, {}))
    llm = traffic.start(target, drafter, tmp_path, {"num_speculative_tokens": "auto"})
    results = llm.generate(tiny.ids([5, 6, 7]), traffic.params(0))
    assert "plain" in {call.name for call in llm._engine.runner.programs._ready}
    check_all(llm, oracle, results)


def test_a_long_text_keeps_the_end_of_its_prompt_and_the_start_of_its_reply(llm, oracle, monkeypatch):
    monkeypatch.setattr(capture, "_MAX_ROWS", 30)
    monkeypatch.setattr(capture, "_MAX_PROMPT_ROWS", 13)
    prompt = tiny.random_tokens(70)
    for seed in range(2):  # The second has a prefix hit that ends within its rows.
        text = prompt + tiny.complete(llm, prompt, traffic.params(seed, max_tokens=40)).token_ids
        [answer] = [x for x in traffic.stored(llm) if x.tokens[-17:].tolist() == text[70:87]]
        assert_as_in_transformers(oracle, answer, text, 70, first=70 - len(answer.tokens) + 17)
        assert len(answer.tokens) == (23 if seed else 30)
    assert sorted(traffic.stored(llm).column("first_positions")) == [57, 64]


def test_a_request_with_a_salt_is_never_captured(llm):
    secret, plain = tiny.random_tokens(20, 1), tiny.random_tokens(20, 2)
    llm.generate([tiny.ids(secret) | {"cache_salt": "tenant"}, tiny.ids(plain)], traffic.params(0))
    [answer] = traffic.stored(llm)
    assert answer.tokens[:20].tolist() == plain
    assert len(llm._learner._captures[0]._pages) == len(answer.tokens) // 16


def test_without_a_learn_dir_a_round_reports_no_states_and_nothing_is_set_up(llms):
    llm = llms("eagle3")
    assert llm._learner is None and llm._engine.capture is None and not traffic.readings(llm)
    assert llm._engine.runner.run(Plan.blank(llm._engine.layout), 1, 0).captured is None
    with pytest.raises(specjax.InputError, match="learn_dir"):
        llm.learn()


def test_the_engine_goes_on_while_the_copier_is_stuck_and_what_is_kept_is_right(llm, oracle, monkeypatch):
    monkeypatch.setattr(capture, "_BATCH_ROUNDS", 2)
    [capturer], stuck = llm._learner._captures, threading.Event()
    capturer._max_held = 10 * 32 * 3 * 64 * 2  # Ten rounds.
    capturer._copier.submit(stuck.wait)
    try:
        done = traffic.serve(llm, 12)
        assert capturer._queued - capturer._copied <= capturer._max_held
    finally:
        stuck.set()
    texts = [prompt + reply for prompt, reply in zip(traffic.prompts(12), traffic.texts(done), strict=True)]
    answers = list(traffic.stored(llm))
    assert 0 < len(answers) < 12 and traffic.readings(llm)["dropped_answers"] == 12 - len(answers)
    for answer in answers:
        [text] = [text for text in texts if text[:6] == answer.tokens[:6].tolist()]
        assert len(answer.tokens) < len(text)
        assert_as_in_transformers(oracle, answer, text, 6)


def test_memory_stays_bounded_while_the_disk_is_stuck(llm, monkeypatch):
    monkeypatch.setattr(capture, "_MEMORY_BYTES", 200_000)
    kept = llm._learner.store
    with kept._disk_lock:
        assert len(traffic.serve(llm, 60)) == 60
        llm._learner._captures[0].drain()
        assert 100_000 < kept.unwritten_bytes <= 200_000 and kept.num_dropped > 40
    count = len(traffic.stored(llm))
    assert count + kept.num_dropped == 60 and kept.unwritten_bytes == 0
    traffic.serve(llm, 4)
    assert len(traffic.stored(llm)) == count + 4


def test_the_oldest_answers_make_room_on_the_disk_except_those_in_use(
    target, drafter, tmp_path, one_bucket, monkeypatch
):
    llm = traffic.start(target, drafter, tmp_path, {"learn_disk_gb": 400_000 / 1e9})
    traffic.serve(llm, 40)
    assert 0 < len(traffic.stored(llm)) < 20  # A period takes in a quarter of the bound.
    monkeypatch.setattr(store, "_PERIOD_SECONDS", 0)
    with llm._learner.store.selecting() as selection:
        for seed in range(1, 12):
            traffic.serve(llm, 4, seed)
            assert sum(path.stat().st_size for path in traffic.stored(llm).shards) <= 400_000
        assert all(shard.path.exists() for shard in selection.training)
    for seed in range(12, 15):
        traffic.serve(llm, 4, seed)
        prompts = [answer.tokens[:6].tolist() for answer in traffic.stored(llm)]
    assert not selection.training[-1].path.exists()
    assert all(prompt in prompts for prompt in traffic.prompts(4, 14)) and len(prompts) > 15


def test_a_full_disk_gets_one_message_and_capture_resumes_when_there_is_room(llm, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        for seed in range(3):
            traffic.serve(llm, 8, seed)
            assert len(traffic.stored(llm)) == 0
    assert caplog.text.count("is full") == 1 and traffic.readings(llm)["dropped_answers"] == 24
    traffic.serve(llm, 8)
    assert len(traffic.stored(llm)) == 8


def test_answers_are_written_unasked_privately_and_by_prompt_to_one_side(
    target, drafter, tmp_path, one_bucket
):
    (folder := tmp_path / "my dir é").mkdir(0o755)
    llm = traffic.start(target, drafter, folder)
    traffic.serve(llm, 40, n=2)
    wait_for(lambda: traffic.readings(llm)["captured_answers"] >= 32)
    del llm
    training, held_out = (
        traffic.Corpus(sorted(folder.glob(f"{part}/*.safetensors"))) for part in ("answers", "held-out")
    )
    assert len(training) + len(held_out) == 80 and 0 < len(held_out) < 24
    assert not {tuple(x.tokens[:6]) for x in training} & {tuple(x.tokens[:6]) for x in held_out}
    assert not [path for path in [folder, *folder.rglob("*")] if path.stat().st_mode & 0o077]
