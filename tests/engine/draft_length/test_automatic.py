"""Automatic N and lookups in a running engine. Costs are given, so that no test depends on a clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import scripted
import tiny
from exactness import ON_CPU_KERNELS, check_every_way, essence, one_by_one, together

from specjax import InputError, SamplingParams, SpeculationStats
from specjax.config import SpeculativeConfig
from specjax.drafters import Lookup
from specjax.engine import timing
from specjax.engine.draft_length import AutomaticDraftLength, automatic, costs
from specjax.engine.draft_length.corpus import Corpus
from specjax.engine.draft_length.costs import Costs

pytestmark = [ON_CPU_KERNELS, pytest.mark.usefixtures("one_bucket")]
LONG = SamplingParams(seed=0, max_tokens=100, ignore_eos=True)
SMALL = {"num_gpu_blocks_override": 9}


def with_costs(llm, knee=6, share=0.05):
    """Give `llm` an automatic N that knows nothing yet, on a machine of known costs."""
    engine = llm._engine
    engine.draft_length = AutomaticDraftLength(engine.loaded, engine.runner.programs.token_buckets)
    engine.draft_length.costs = Costs(knee, share, engine.layout.policy.stepwise)
    engine.draft_length.learn_timing = lambda timing: None
    return llm


def total(llm, prompts, params=LONG):
    results = llm.generate([tiny.ids(prompt) for prompt in prompts], params)
    return SpeculationStats.total(result.outputs[0].stats for result in results)


@pytest.mark.parametrize(
    ("drafter", "num_drafts", "spec"),
    [
        ("near", "auto", {}),
        ("dspark", "auto", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((name, "auto", {}) for name in ("eagle3", "dflash", "ngram", "suffix")),
                ("suffix", 5, {}),
                ("near", 4, {"enable_adaptive_verification": True}),
            ]
        ),
    ],
)
def test_the_text_is_the_plain_one(llms, drafter, num_drafts, spec):
    """Costs change at random, so that it drafts little, much and nothing by turns."""
    llm, rng = llms(drafter, num_drafts, spec, **SMALL), np.random.default_rng(0)

    def change_costs(timing):
        if rng.random() < 0.1:
            llm._engine.draft_length.costs = Costs(rng.choice([0.5, 6, 200]), rng.choice([0.01, 1]), True)

    if llm._loaded.layout.policy.adaptive:
        llm._engine.draft_length.learn_timing = change_costs
    stats = check_every_way(llm, expected := essence(one_by_one(llms())))
    again = together(llm)
    assert essence(again) == expected
    if (drafter, num_drafts) == (
        "suffix",
        "auto",
    ):  # In random text, only a match with an earlier reply pays.
        stats = [result.outputs[0].stats for result in again]
    assert sum(each.num_accepted_tokens for each in stats) > 0


def test_rounds_are_timed_and_the_next_engine_starts_from_that(llms, monkeypatch):
    monkeypatch.setattr(costs, "Costs", Costs)
    engine = llms("near", "auto", **SMALL)._engine
    first = engine.draft_length = AutomaticDraftLength(engine.loaded, engine.runner.programs.token_buckets)
    total(llms("near", "auto", **SMALL), [[5], [6]])
    second = AutomaticDraftLength(engine.loaded, engine.runner.programs.token_buckets)
    assert second.costs.observations == first.costs.observations >= 24


def test_a_drafter_that_runs_in_the_launching_thread_is_timed_as_the_drafter(llms, monkeypatch):
    llm, now, timings = with_costs(llms("self", "auto", {"enable_lookup": False})), [0], []
    programs = llm._engine.runner.programs

    def run(call, *arguments, launch=programs.run):
        now[0] += 3 if call.name == "propose" else 10
        return launch(call, *arguments)

    monkeypatch.setattr(programs, "run", run)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    llm._engine.draft_length.learn_timing = timings.append
    total(llm, [tiny.random_tokens(9)])
    assert {(each.verify_seconds, each.draft_seconds) for each in timings if each.drafted} == {(10, 3)}


def test_it_stops_drafting_for_a_wrong_drafter_and_starts_again_for_a_right_one(llms):
    llm, prompts = with_costs(llms("scripted", "auto", {"enable_lookup": False})), [[5 + i] for i in range(9)]
    for prompt in prompts:
        text = prompt + tiny.complete(llms(), prompt, LONG).token_ids
        scripted.follow(llm, text, 0 if prompt < prompts[4] else 15)
    wrong, right = ([total(llm, [prompt]) for prompt in part] for part in (prompts[:4], prompts[4:]))
    assert wrong[0].num_draft_tokens > 10
    assert 0 < sum(stats.num_draft_tokens for stats in wrong[1:]) < 12
    assert right[-1].num_accepted_tokens > 85


@pytest.mark.parametrize("odd", [1, 9])
def test_a_drafter_that_failed_on_the_first_requests_gets_a_second_chance(llms, odd):
    llm, short = with_costs(llms("scripted", "auto", {"enable_lookup": False})), {"max_tokens": 40}
    for index in range(odd + 1):
        prompt = [5 + index % 9, 5 + index // 9]
        text = prompt + tiny.complete(llms(), prompt, LONG).token_ids
        scripted.follow(llm, text, 0 if index < odd else 15)
        stats = total(llm, [prompt], LONG.model_copy(update=short))
    assert stats.num_accepted_tokens > 20  # Of 40.


def test_it_drafts_less_as_rows_and_steps_get_dearer(llms):
    def drafted(prompts, **machine):
        llm = with_costs(llms("near", "auto", **SMALL), **machine)
        short = LONG.model_copy(update={"max_tokens": 30})
        return sum(total(llm, batch, short).num_draft_tokens for batch in prompts)

    alone, together = [[[5 + i]] for i in range(4)], [[[5 + i] for i in range(4)]]
    assert drafted(alone, knee=200) > drafted(alone) > 2 * drafted(together, knee=2)
    assert drafted(alone) > 2 * drafted(alone, share=1)


def test_a_draft_model_that_lagged_catches_up_and_costs_no_prefix_hit(llms):
    llm, prompt = with_costs(llms("self", "auto", {"enable_lookup": False}), knee=200), tiny.random_tokens(70)
    engine = llm._engine
    tiny.complete(llm, prompt, SamplingParams(max_tokens=4, max_speculative_tokens=0))
    assert not engine.runner.state.memory.cache.length.any()
    [again] = llm.generate(tiny.ids(prompt), LONG)
    stats = again.outputs[0].stats
    assert again.num_cached_tokens == 64
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 30


def test_a_drafter_that_slept_shares_only_the_pages_before_its_gap(llms, monkeypatch):
    monkeypatch.setattr(
        automatic, "_PROMPTS_PER_TRIAL", 1
    )  # It reads every prompt, although it does not pay.
    llm, prompt = with_costs(llms("dspark", "auto", **SMALL), share=1), tiny.random_tokens(20)
    engine, reply = llm._engine, tiny.complete(llm, prompt, LONG).token_ids
    [again] = llm.generate(tiny.ids(prompt + reply), SamplingParams(max_tokens=1))
    assert again.num_cached_tokens == 112
    target, drafter = (cache.length.tolist() for cache in engine.runner.state.caches)
    assert drafter[target.index(120)] == 16 + 8  # Its slot depends on the requests before it.


def test_a_lookup_takes_over_where_an_earlier_reply_recurs(llms):
    llm, prompt = with_costs(llms("dspark", "auto", **SMALL)), tiny.random_tokens(9)
    first, second = total(llm, [prompt]), total(llm, [prompt])
    assert first.num_accepted_tokens < 20 and second.num_accepted_tokens > 70
    assert second.num_accepted_tokens_per_pos[llm._loaded.layout.max_drafter_drafts] > 0
    llm.reset_prefix_cache()
    assert total(llm, [prompt]).num_accepted_tokens < 20


def test_a_useless_drafter_reads_few_prompts_until_it_has_new_weights(llms):
    llm = with_costs(llms("eagle3", "auto", {"enable_lookup": False}, max_num_seqs=1, **SMALL))

    def prompts_read(seeds):
        read = 0
        for seed in seeds:
            tiny.complete(llm, tiny.random_tokens(40, seed), LONG.model_copy(update={"max_tokens": 2}))
            read += int(llm._engine.runner.state.memory.cache.length[0]) >= 40
        return read

    assert prompts_read(range(2)) == 2
    total(llm, [tiny.random_tokens(9, seed) for seed in range(4)])
    assert prompts_read(range(2, 18)) == 2
    llm._engine.draft_length.forget_acceptance()
    assert prompts_read(range(18, 20)) == 2


def test_the_lookup_spares_its_rows_for_the_slowest_of_a_batch(llms):
    llm, known, new = with_costs(llms("suffix", "auto")), tiny.random_tokens(9), tiny.random_tokens(10)

    def greatest_lead(delay):
        """The second request's reply can be copied from an earlier one, and the first request's cannot."""
        llm.reset_prefix_cache()
        total(llm, [known])
        engine, lead = llm._engine, 0
        slow, fast = (engine.prepare(prompt, LONG) for prompt in (new, known))
        engine.submit(slow)
        for _ in range(delay):
            engine.step()
        engine.submit(fast)
        while engine.busy:
            engine.step()
            lead = max(lead, len(fast.samples[0].tokens) - len(slow.samples[0].tokens))
        return lead

    # A request that comes later has a caller of its own. Two rounds of 15 drafts are in flight at a time.
    assert greatest_lead(0) <= 8 + 3 * 15 < greatest_lead(1)


def test_a_schedule_sets_n_by_the_batch(llms):
    ranges = [[4, 4, 0], [1, 1, 3], [3, 3, 1]]
    llm = llms("self", None, {"num_speculative_tokens_per_batch_size": ranges})
    params = LONG.model_copy(update={"max_tokens": 25})
    lengths = [
        total(llm, [[5 + i] for i in range(count)], params).mean_accepted_length for count in (1, 2, 3, 4)
    ]
    assert lengths == [4, 4, 2, 1]


@pytest.mark.parametrize(
    "ranges", [[[2, 4, 1]], [[1, 4, 1], [4, 8, 0]], [[1, 0, 1]], [[1, 4, -1]], [1, 4, 1], "x"]
)
def test_a_bad_schedule_is_refused(ranges):
    with pytest.raises(InputError, match=r"start at 1.*such as"):
        SpeculativeConfig.of(num_speculative_tokens_per_batch_size=ranges)


@pytest.mark.parametrize(("tokens", "replies", "kept"), [(1000, 100, 9), (1000, 2, 2), (70, 100, 2)])
def test_the_corpus_finds_the_replies_that_it_still_has(tokens, replies, kept):
    corpus, texts = Corpus(Lookup(1, 8, tokens, replies)), np.arange(270).reshape(9, 30).tolist()
    for text in texts:
        corpus.add(text)
    for index, text in enumerate(texts):
        corpus.excerpt([999, *text[:12]], excerpt := np.full(14, -1))
        assert excerpt.tolist() == (text[4:18] if index >= 9 - kept else [-1] * 14)
