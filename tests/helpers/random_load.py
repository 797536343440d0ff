"""A seeded mix of requests that arrive, fail and are aborted at random, compared with plain decoding."""

import random

import pytest
import tiny

from specjax import SamplingParams, SpeculationStats

ENDLESS_SCHEMA = {"type": "object", "properties": {"k": {"$ref": "#"}}, "required": ["k"]}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [3, "large", None]}},
    "required": ["name", "size"],
}


def dead_end(after):
    return {"grammar": f"start: {'A ' * after}X\nA: /[a-z]/\nX: /[^\\s\\S]/"}


GRAMMARS = [{"json": SCHEMA}, {"regex": r"[a-c]{9,20}-é[0-9]{3}"}, {"choice": ["north", "north-east"]}]
FAILING = [dead_end(4), dead_end(12), {"json": ENDLESS_SCHEMA}]
SAMPLING = {
    "n": [2, 3],
    "top_k": [1, 5, 40],
    "top_p": [0.9, 0.3, 1e-60],
    "min_p": [0.05],
    "repetition_penalty": [1.3, 0.8],
    "frequency_penalty": [0.5, -0.3],
    "presence_penalty": [0.8],
    "logit_bias": [{7: 4.0, 90: -100}],
    "logprobs": [0, 2],
    "prompt_logprobs": [0, 1],
    "max_speculative_tokens": [0, 1],
}
STOPPING = {
    "stop": [["a", "b"], ["e", "xy"]],
    "include_stop_str_in_output": [True],
    "stop_token_ids": [range(100, 110)],
    "min_tokens": [8],
    "ignore_eos": [True],
}


def draw_job(rng, index):
    """Every eighth has a grammar that fails. Prompts share their beginnings, for the prefix cache."""
    prompt = tiny.random_tokens(80, rng.randrange(2))[: rng.choice([rng.randint(1, 8), rng.randint(9, 80)])]
    grammar = FAILING[index // 8 % 3] if index % 8 == 3 else rng.choice([*GRAMMARS, *[None] * 7])
    choices = SAMPLING if grammar else SAMPLING | STOPPING
    settings = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.2}
    temperature = rng.choice([0.6, 1.0, 1.5, *[0] * ("n" not in settings)])
    length = rng.randint(14, 47)
    return prompt, SamplingParams(
        seed=index, temperature=temperature, max_tokens=length, structured_outputs=grammar, **settings
    )


def outcome(done):
    return done.token_ids, done.text, done.finish_reason, done.stop_reason, done.error


def assert_same_logprobs(ours, theirs, tolerance):
    ours, theirs = (
        [(token, entry) for position in scores or [] for token, entry in (position or {}).items()]
        for scores in (ours, theirs)
    )
    assert [(token, entry.rank) for token, entry in ours] == [(token, entry.rank) for token, entry in theirs]
    assert [entry.logprob for _, entry in ours] == pytest.approx(
        [entry.logprob for _, entry in theirs], rel=0, abs=tolerance
    )


def check(llm, plain, seed, tolerance, count=24):
    """`llm` has a cache that holds one long request, and `plain` has no drafter."""
    rng, engine, requests, aborted = random.Random(seed), llm._engine, [], []
    preemptions = engine.scheduler.num_preemptions
    for index in range(count):
        requests.append(engine.prepare(*draw_job(rng, index)))
        engine.submit(requests[-1])
        for _ in range(rng.choice([0, 1, 3, 8, 40])):
            engine.step()
        if rng.random() < 0.25:
            aborted.append(rng.choice(requests[-3:]))
            engine.abort(aborted[-1])
    while engine.busy:
        engine.step()
    tiny.assert_all_returned(llm)

    for request in requests:
        plain.reset_prefix_cache()
        [expected], actual = plain.generate(tiny.ids(request.prompt), request.params), request.result()
        for ours, theirs in zip(actual.outputs, expected.outputs, strict=True):
            if request in aborted and ours.finish_reason == "abort" and not ours.error:
                assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
            else:
                assert outcome(ours) == outcome(theirs), request.params
                assert_same_logprobs(ours.logprobs, theirs.logprobs, tolerance)
                if request not in aborted:
                    assert_same_logprobs(actual.prompt_logprobs, expected.prompt_logprobs, tolerance)

    results = [request.result() for request in requests]
    outputs = [done for result in results for done in result.outputs]
    stats = SpeculationStats.total(done.stats for done in outputs)
    return {
        "accepted drafts": stats.num_accepted_tokens,
        "rejected drafts": stats.num_draft_tokens - stats.num_accepted_tokens,
        "preemptions": engine.scheduler.num_preemptions - preemptions,
        "prefix hits": sum(result.num_cached_tokens > 0 for result in results),
        "failed grammars": sum(bool(done.error) for done in outputs),
        "aborts": sum(done.finish_reason == "abort" and not done.error for done in outputs),
        "stops": sum(done.stop_reason is not None for done in outputs),
    }


def check_seeds(llm, plain, seeds, tolerance=0):
    """Between them, the seeds must have exercised everything. `tolerance` is for logprobs."""
    counts = [check(llm, plain, seed, tolerance) for seed in seeds]
    assert [name for name in counts[0] if not any(each[name] for each in counts)] == []
    assert (
        not llm._loaded.layout.policy.adaptive
        or type(llm._engine.draft_length).__name__ == "AutomaticDraftLength"
    )
