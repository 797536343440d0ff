"""What goes wrong in an engine reaches only those whom it concerns, and never passes in silence."""

import itertools
import json
import logging
import multiprocessing
import shutil
import subprocess
import sys
from types import SimpleNamespace

import families
import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny
from exactness import ON_CPU_KERNELS
from random_load import FAILING, outcome

import specjax
from specjax import SamplingParams
from specjax.engine import runner
from specjax.engine.draft_length import AutomaticDraftLength, automatic
from specjax.engine.draft_length.costs import Costs
from specjax.engine.requests import guide
from specjax.engine.requests.detokenizer import Detokenizer
from specjax.engine.requests.request import Sample

pytestmark = pytest.mark.usefixtures("one_bucket")
PARAMS = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32}


def changed(**settings):
    return SamplingParams(**PARAMS.model_dump(exclude_unset=True) | settings)


@pytest.mark.parametrize("grammar", FAILING, ids=["4 tokens", "12 tokens", "endless schema"])
def test_a_lone_grammar_that_fails_under_automatic_n(llms, grammar, caplog):
    llm = llms("near", "auto")
    done = tiny.complete(llm, [5], SamplingParams(structured_outputs=grammar, seed=0, max_tokens=99))
    assert done.finish_reason == "abort" and "grammar reached a dead end" in done.error
    assert "Choosing N failed" not in caplog.text
    tiny.assert_all_returned(llm)


@ON_CPU_KERNELS
@pytest.mark.parametrize(
    ("owner", "name"),
    [(runner, "_describe"), (guide.Guide, "walk"), (Sample, "extend"), (Detokenizer, "add")],
)
def test_an_error_in_the_hosts_work_ends_one_request(llms, monkeypatch, owner, name):
    llm, works = llms("near", "auto"), getattr(owner, name)
    doomed = SamplingParams(structured_outputs={"regex": "[a-z]{30}"}, seed=13, max_tokens=33)
    prompts, params = [tiny.ids([5 + i]) for i in range(3)], [PARAMS, doomed, PARAMS]
    expected = llms().generate(prompts, params)

    def fail_for_one(subject, *args, **options):
        sample = getattr(subject, "sample", None) or getattr(subject, "_sample", subject)
        own = sample.request.params if isinstance(sample, Sample) else subject._params
        return 1 / 0 if own.seed == 13 else works(subject, *args, **options)

    monkeypatch.setattr(owner, name, fail_for_one)
    with pytest.raises(specjax.SpecjaxError, match="failed on this request with ZeroDivisionError") as raised:
        llm.generate(prompts, params)
    first, second, third = (result.outputs[0] for result in raised.value.outputs)
    assert [outcome(first), outcome(third)] == [outcome(result.outputs[0]) for result in expected[::2]]
    assert second.finish_reason == "abort" and second.error == str(raised.value)
    tiny.assert_all_returned(llm)


@ON_CPU_KERNELS
@pytest.mark.parametrize(
    ("owner", "name"),
    [(automatic, "choose"), *((AutomaticDraftLength, name) for name in ("draft_rows", "decide", "learn"))],
)
def test_an_error_in_choosing_n_brings_plain_rounds_for_a_while(llms, monkeypatch, caplog, owner, name):
    llm, works, calls = llms("near", "auto"), getattr(owner, name), itertools.count()
    expected = tiny.complete(llms(), [5], PARAMS).token_ids
    monkeypatch.setattr(owner, name, lambda *args: 1 / 0 if next(calls) == 1 else works(*args))
    assert tiny.complete(llm, [5], PARAMS).token_ids == expected
    assert caplog.text.count("Choosing N failed") == 1
    plain = tiny.complete(llm, [5], PARAMS)
    assert (plain.token_ids, plain.stats.num_draft_tokens) == (expected, 0)
    llm._engine.draft_length.rounds_left = 5
    again = tiny.complete(llm, [5], PARAMS)
    assert again.token_ids == expected and again.stats.num_accepted_tokens > 0


def with_nan(source, folder, suffix, row):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    next(x for name, x in tensors.items() if name.endswith(suffix))[row, 3] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("tensor", ["lm_head.weight", "0.mlp.down_proj.weight"])
def test_one_nan_in_the_weights_is_an_error(target, tmp_path, tensor):
    llm = specjax.LLM(with_nan(target, tmp_path, tensor, 9), **SIZES)
    for settings in ({"temperature": 0}, {}, {"top_k": 5, "top_p": 0.9, "logprobs": 1}):
        with pytest.raises(specjax.SpecjaxError, match=r"logits are not finite.*float16.*damaged file"):
            tiny.complete(llm, [5, 6], changed(**settings))
    with pytest.raises(specjax.SpecjaxError, match="not finite"):
        list(llm.stream(tiny.ids([5]), PARAMS))
    tiny.assert_all_returned(llm)


@ON_CPU_KERNELS
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_nan_stays_with_the_request_that_met_it(target, tmp_path, family):
    """Only token 9's embedding has it. Later requests get the failed one's slot and pages."""
    if family != "llama":
        target = families.save_release(family, families.build(family), tmp_path / "sound")
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    damaged = with_nan(target, tmp_path / "damaged", "embed_tokens.weight", 9)
    llm = specjax.LLM(damaged, speculative_config=config, num_gpu_blocks_override=9, **SIZES)
    params, sound = changed(logit_bias={9: -100}), [tiny.ids([5 + i, 6]) for i in range(4)]
    expected = [result.outputs[0].token_ids for result in llm.generate(sound, params)]
    llm.reset_prefix_cache()
    with pytest.raises(specjax.SpecjaxError, match="not finite") as raised:
        llm.generate([sound[0], tiny.ids([9] * 70), sound[1]], params)
    assert [result.outputs[0].token_ids for result in raised.value.outputs] == [expected[0], [], expected[1]]
    assert [result.outputs[0].token_ids for result in llm.generate(sound, params)] == expected


@pytest.mark.parametrize(
    "setting", [{"top_p": 1e-60}, {"top_p": 1e-40}, {"temperature": 1e-60}, {"min_p": 1 - 1e-12}], ids=str
)
def test_a_setting_beyond_float32_that_means_greedy(llms, setting):
    assert (
        tiny.complete(llms("near", "auto"), [5], changed(**setting)).token_ids
        == tiny.complete(llms(), [5], changed(temperature=0)).token_ids
    )


def test_repetition_penalties_beyond_float32_keep_their_meaning(llms):
    def reply(penalty):
        return tiny.complete(llms(), range(20, 30), changed(temperature=0, repetition_penalty=penalty))

    assert reply(1e60).token_ids == reply(1e6).token_ids
    assert reply(1e-60).token_ids == reply(1e-6).token_ids != reply(1e6).token_ids


@pytest.mark.parametrize(("seconds", "reason"), [(0.001, "length"), (0.1, "abort")])
def test_a_grammar_has_a_budget(llms, monkeypatch, seconds, reason):
    """On this clock, each call of the grammar's engine takes `seconds`."""
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(guide, "time", SimpleNamespace(thread_time=lambda: next(ticks)))
    ambiguous = SamplingParams(
        structured_outputs={"grammar": "start: s\ns: s s | /./"}, seed=0, max_tokens=30, logit_bias={2: -100}
    )
    results = llms("near", "auto").generate([tiny.ids([5])] * 2, [ambiguous, PARAMS])
    slow, other = (result.outputs[0] for result in results)
    assert (slow.finish_reason, other.finish_reason) == (reason, "length")
    assert reason == "length" or "holds up every other request" in slow.error


def test_a_short_request_starts_while_a_long_prompt_is_taken_in(llms):
    engine, order = llms(max_num_batched_tokens=8)._engine, []
    for name, length in (("long", 120), ("short", 3)):
        params = changed(max_tokens=4)
        engine.submit(engine.prepare(tiny.random_tokens(length), params, lambda _, n=name: order.append(n)))
        engine.step()
    while engine.busy:
        engine.step()
    assert order == ["short"] * 4 + ["long"] * 4


_COMPILE = """
import jax
from specjax.engine.startup.devices import start_backend
start_backend(True)
print(jax.jit(lambda x: 2 * x + 1)(20))
"""


def test_a_truncated_compile_cache_heals(tmp_path, monkeypatch):
    def start():
        done = subprocess.run([sys.executable, "-c", _COMPILE], capture_output=True, text=True)
        assert done.stdout == "41\n" and "Warning" not in done.stderr, done.stderr

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start()
    entries = list(tmp_path.rglob("*-cache"))
    for path in entries:
        path.write_bytes(path.read_bytes()[:100])
    start()
    assert entries and all(path.stat().st_size > 100 for path in entries)


@pytest.mark.parametrize("key", ["observations", "mean", "spread"])
@pytest.mark.parametrize("value", [np.inf, np.nan, 1e300])
def test_a_cost_profile_with_a_wild_number_heals(tmp_path, key, value):
    path, costs = tmp_path / "costs.json", Costs(6, 0.1, True)
    costs.save(path)
    content = json.loads(path.read_text())
    content[key] = value if key == "observations" else np.where(content[key], value, 0).tolist()
    path.write_text(json.dumps(content))
    costs.load(path)
    costs.saw_verify(0.01, 4, 1, 0)
    assert costs.verify_seconds(np.array([4]), 1) == pytest.approx(0.01, rel=0.05)
    costs.save(path)
    (later := Costs(6, 0.1, True)).load(path)
    assert later.observations == costs.observations


def test_a_useless_drafter_under_automatic_n_is_named_once(target, tmp_path, caplog):
    """It is as large as the target, so automatic N hardly lets it draft."""
    drafter = tiny.save_model(tmp_path, seed=5)
    llm = specjax.LLM(target, speculative_config={"model": drafter, "enable_lookup": False}, **SIZES)
    draft_length = llm._engine.draft_length
    draft_length.costs, draft_length.learn_timing = Costs(6, 0.3, True), lambda timing: None
    with caplog.at_level(logging.WARNING, "specjax"):
        for first in range(5, 11):
            tiny.complete(llm, [first], changed(temperature=0, max_tokens=100))
    [warning] = caplog.messages
    assert str(drafter) in warning and "drafting gains nothing" in warning


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's driver does not survive a fork")
def test_a_forked_child_is_told_to_use_spawn(llms, target):
    llm, context = llms(), multiprocessing.get_context("fork")
    tiny.complete(llm, [5], PARAMS)
    calls = [
        lambda: tiny.complete(llm, [5], PARAMS),
        lambda: list(llm.stream(tiny.ids([5]), PARAMS)),
        lambda: specjax.LLM(target),
        lambda: specjax.generate(target, "Hi"),
    ]

    def child():
        for call in calls:
            with pytest.raises(specjax.DeviceError, match="spawn"):
                call()

    process = context.Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
