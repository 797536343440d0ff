"""Batching, pages, aborts and faults."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

from specjax import SamplingParams
from specjax.engine.pages import PagePool, extend_digests
from specjax.engine.stats import CONTEXT_RANGES, Totals

LONG = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("drafter", [None, "self", "near"])
def test_random_arrivals_and_aborts_leave_the_others_alone(llms, drafter, seed):
    rng, llm = random.Random(seed), llms(drafter, num_gpu_blocks_override=9)
    engine, requests = llm._engine, []
    for _ in range(20):
        prompt = tiny.random_tokens(80, rng.randrange(2))[: rng.randint(1, 80)]
        params = SamplingParams(
            n=rng.choice([1, 1, 3]),
            seed=rng.randrange(99),
            max_tokens=rng.randint(1, 70),
            stop=rng.choice([None, ["a", "b"]]),
            frequency_penalty=rng.choice([0, 0.5]),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        requests.append(engine.prepare(prompt, params))
        engine.submit(requests[-1])
        for _ in range(rng.randrange(14)):
            engine.step()
        if rng.random() < 0.3:
            engine.abort(rng.choice(requests[-4:]))
    while engine.busy:
        engine.step()
    tiny.assert_all_returned(llm)

    for request in requests:
        [expected], actual = llms().generate(tiny.ids(request.prompt), request.params), request.result()
        for ours, theirs in zip(actual.outputs, expected.outputs, strict=True):
            if ours.finish_reason == "abort":
                assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
                continue
            assert (ours.token_ids, ours.text, ours.stop_reason) == (
                theirs.token_ids,
                theirs.text,
                theirs.stop_reason,
            )
            assert drafter != "self" or ours.stats.num_accepted_tokens == ours.stats.num_draft_tokens
        if actual.outputs[0].token_ids and actual.prompt_logprobs:
            assert [list(entry or []) for entry in actual.prompt_logprobs] == [
                [],
                *([t] for t in request.prompt[1:]),
            ]


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode(llms):
    engine, deltas = llms()._engine, {"short": [], "long": []}
    for name, length in (("short", 3), ("long", 120)):
        engine.submit(engine.prepare(tiny.random_tokens(length), LONG, deltas[name].append))
    while not deltas["long"]:
        engine.step()
    assert len(deltas["short"]) == 4  # 120 tokens at 32 a round, less the other request's.
    while engine.busy:
        engine.step()


def test_the_samples_of_a_request_share_one_prefill(llms):
    engine = llms()._engine
    engine.submit(engine.prepare(tiny.random_tokens(20), SamplingParams(n=3, max_tokens=9, ignore_eos=True)))
    while engine.scheduler.waiting:
        engine.step()
    assert [slot.num_cached[0] for slot in engine.scheduler.running.values()][1:] == [16, 16]
    while engine.busy:
        engine.step()


def test_prefix_caching_can_be_turned_off(llms):
    prompt = tiny.ids(tiny.random_tokens(40))
    for enabled in (True, False):
        llm = llms() if enabled else llms(enable_prefix_caching=False)
        assert [llm.generate(prompt)[0].num_cached_tokens for _ in range(2)] == [0, 32 * enabled]


def test_closing_a_stream_frees_its_request(llms):
    llm = llms("near")
    stream = llm.stream(tiny.ids([5]), LONG)
    next(stream)
    assert llm._engine.busy
    stream.close()
    tiny.assert_all_returned(llm)


def test_interleaved_streams_and_threads_get_their_own_texts(llms):
    llm, prompts = llms("near"), [tiny.random_tokens(n) for n in range(3, 9)]
    expected = [tiny.complete(llms(), prompt, LONG).token_ids for prompt in prompts]
    first, second = (llm.stream(tiny.ids(prompt), LONG) for prompt in prompts[:2])
    next(first)
    assert [list(stream)[-1].completion.token_ids for stream in (second, first)] == expected[1::-1]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: tiny.complete(llm, prompt, LONG).token_ids, prompts)) == expected


def test_the_engine_survives_an_interrupt_that_loses_its_state(llms, monkeypatch):
    llm, prompt = llms("near"), tiny.random_tokens(40)
    expected, runner = tiny.complete(llm, prompt, LONG), llm._engine.runner
    verify = runner.programs.run

    def interrupted(*args):
        verify(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.programs, "run", interrupted)
        tiny.complete(llm, prompt, LONG)
    assert tiny.complete(llm, prompt, LONG) == expected
    tiny.assert_all_returned(llm)


def test_a_pool_uses_blank_pages_first_then_evicts_a_prefix_from_its_end():
    pool, digests = PagePool(4), []
    extend_digests(digests, list(range(50)))
    table = pool.start([], 0)
    assert pool.grow(table, 50)
    pool.publish(table, digests, committed=47)
    assert pool.count_hits(digests) == 2
    pool.release(table)
    other = pool.start([], 0)
    for tokens, hits in [(32, 2), (48, 1), (64, 0)]:
        assert pool.grow(other, tokens)
        assert pool.count_hits(digests) == hits
    assert not pool.grow(other, 65)


def test_a_page_is_named_after_its_whole_prefix():
    first, second = [], []
    extend_digests(first, [1] * 16 + [3] * 16)
    extend_digests(second, [2] * 16 + [3] * 16)
    assert len({*first, *second}) == 4


def test_acceptance_is_counted_by_the_length_of_the_context():
    totals = Totals.zero(3)
    for verified, accepted, context in (3, 2, 511), (3, 1, 512), (2, 2, 1023), (0, 0, 600), (1, 0, 10**6):
        totals.count_draft(verified, accepted, context)
    counts = zip(CONTEXT_RANGES, totals.drafts_by_context, totals.accepted_by_context, strict=True)
    assert [row for row in counts if row[1]] == [(0, 1, 2), (512, 2, 3), (262144, 1, 0)]
