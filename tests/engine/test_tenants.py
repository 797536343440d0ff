"""What keeps clients apart and in order: `cache_salt` and `priority`."""

import random

import numpy as np
import pytest
import tiny

from specjax import InputError, SamplingParams
from specjax.drafters import Lookup
from specjax.engine.draft_length.corpus import Corpus

LONG = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)


def finish(engine):
    while engine.busy:
        engine.step()


@pytest.mark.parametrize("drafter", ["near", "suffix"])
def test_only_requests_with_one_salt_share_pages_and_lookups(llms, drafter):
    """Both keep earlier replies. The same seed gives the same reply, which a lookup would draft whole."""
    engine, prompt = llms(drafter, "auto", num_gpu_blocks_override=64)._engine, tiny.random_tokens(40)

    def run(salt):
        request, pages, excerpts = engine.prepare(prompt, LONG, cache_salt=salt), set(), []
        engine.submit(request)
        while engine.busy:
            engine.step()
            for slot in engine.scheduler.running.values():
                pages |= {(pool, page) for pool, table in enumerate(slot.tables) for page in table.pages[:2]}
                engine._corpus.excerpt(slot.sample.tokens, excerpt := np.full(40, -1), request.salt)
                excerpts.append((excerpt >= 0).any())
        return request.result(), pages, any(excerpts)

    firsts = {salt: run(salt) for salt in ("alice", "bob", None)}
    assert len({tuple(result.outputs[0].token_ids) for result, _, _ in firsts.values()}) == 1
    assert len(set.union(*(pages for _, pages, _ in firsts.values()))) == 3 * len(firsts[None][1])
    for salt, (result, pages, looked_up) in firsts.items():
        assert (result.num_cached_tokens, looked_up) == (0, False)
        again, same_pages, looked_up = run(salt)
        assert (again.num_cached_tokens, same_pages, looked_up) == (32, pages, True)


def test_another_salt_gains_no_drafts_from_an_earlier_reply(llms):
    engine, accepted = llms("suffix")._engine, []
    for salt in ("alice", "bob", "alice"):
        engine.submit(request := engine.prepare([7, 8], LONG, cache_salt=salt))
        finish(engine)
        accepted.append(request.result().outputs[0].stats.num_accepted_tokens)
    assert accepted[0] == accepted[1] < 10 and accepted[2] > 30


def test_an_excerpt_never_holds_another_salts_tokens_even_when_keys_collide():
    """Each salt has tokens of its own between the few that all share, and the table is tiny."""
    rng, corpus, found = random.Random(0), Corpus(Lookup(1, 4, 24, 100)), 0
    for _ in range(2000):
        owner = rng.randrange(1, 30)
        reply = [rng.choice([0, 1, 2, 100 + owner]) for _ in range(rng.randint(1, 9))]
        corpus.excerpt(reply, excerpt := np.full(12, -1), bytes([owner]))
        assert set(excerpt) <= {-1, 0, 1, 2, 100 + owner}
        found += 100 + owner in excerpt
        corpus.add(reply, bytes([owner]))
    assert found > 50


def test_the_lowest_number_starts_first_and_is_preempted_last(llms):
    llm = llms(scheduling_policy="priority", max_num_seqs=2, num_gpu_blocks_override=8)
    engine, ended = llm._engine, []

    def submit(name, priority):
        def note(delta):
            ended.extend([name] * bool(delta.completion))

        engine.submit(
            request := engine.prepare(tiny.random_tokens(30, ord(name)), LONG, note, priority=priority)
        )
        return request

    requests = [submit("a", 9)]
    for _ in range(10):
        engine.step()
    # The cache holds one whole request. "a" has a head start, but gives way to each of the others.
    requests += [submit(*job) for job in [("b", 5), ("c", -1), ("d", 5), ("e", 0)]]
    finish(engine)
    assert "".join(ended) == "cebda" and engine.scheduler.num_preemptions > 0
    for request in requests:
        assert request.result().outputs[0].token_ids == tiny.complete(llms(), request.prompt, LONG).token_ids
    tiny.assert_all_returned(llm)


@pytest.mark.parametrize(("priority", "first"), [(0, "short"), (1, "long")])
def test_a_short_prompt_does_not_overtake_a_more_urgent_one(llms, priority, first):
    engine, order = llms(scheduling_policy="priority", max_num_seqs=2, num_gpu_blocks_override=8)._engine, []
    one = SamplingParams(max_tokens=1)
    engine.submit(engine.prepare(tiny.random_tokens(100), one, lambda _: order.append("long")))
    engine.step()
    engine.submit(engine.prepare([5], one, lambda _: order.append("short"), priority=priority))
    finish(engine)
    assert order[0] == first


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"priority": 1}, "needs scheduling_policy"),
        ({"priority": "high"}, "priority must be a 64-bit whole number"),
        ({"cache_salt": 7}, "cache_salt must be text"),
        ({"cache_salt": "x" * 1025}, "at most 1024 characters"),
    ],
)
def test_mistakes_are_named(llms, given, message):
    with pytest.raises(InputError, match=message):
        llms()._engine.prepare([5], LONG, **given)
