"""Grammars under speculation: masks at every row of a block, and forced tokens as drafts."""

import json
import re

import jsonschema
import pytest
import scripted
import tiny
from exactness import ON_CPU_KERNELS, essence

from specjax import SamplingParams
from specjax.replies.thinking import THINKING, Thinking

pytestmark = [ON_CPU_KERNELS, pytest.mark.usefixtures("one_bucket")]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"type": "integer", "minimum": 3, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["red", "green", None]}, "maxItems": 2},
    },
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
}
PATTERN, CHOICES = r"[a-c]{9,20}-é[0-9]{3}", ["north", "north-east", "south"]
CONSTRAINTS = [{"json": SCHEMA}, None, {"regex": PATTERN}, {"choice": CHOICES}]
SETTINGS = [{"temperature": 0}, {"top_k": 3, "repetition_penalty": 1.2}, {"logprobs": 1}]
JOBS = [(constraint, settings) for settings in SETTINGS for constraint in CONSTRAINTS]
PARAMS = [SamplingParams(structured_outputs=c, seed=i, max_tokens=90, **s) for i, (c, s) in enumerate(JOBS)]
PROMPTS = [tiny.ids(tiny.random_tokens(3 + 3 * i)) for i in range(len(JOBS))]
PROBABILISTIC = {"draft_sample_method": "probabilistic"}


def test_replies_follow_their_grammars_and_leave_the_others_alone(llms):
    results = llms().generate(PROMPTS, PARAMS)
    for (constraint, _), result, prompt, params in zip(JOBS, results, PROMPTS, PARAMS, strict=True):
        done = result.outputs[0]
        if constraint is None:
            assert essence([result]) == essence(llms().generate(prompt, params))
            continue
        assert done.finish_reason == "stop"
        if "json" in constraint:
            jsonschema.validate(json.loads(done.text), SCHEMA)
        else:
            assert re.fullmatch(constraint.get("regex") or "|".join(CHOICES), done.text)


@pytest.mark.parametrize(
    ("drafter", "num_drafts"),
    tiny.crossed(
        ["near", "ngram", "suffix", "eagle3", "dflash", "dspark"], [3, "auto"], quick=[("near", "auto")]
    ),
)
def test_speculation_gives_the_constrained_text(llms, drafter, num_drafts):
    llm = llms(drafter, num_drafts, num_gpu_blocks_override=12)
    before, results = llm._engine.scheduler.num_preemptions, llm.generate(PROMPTS, PARAMS)
    assert essence(results) == essence(llms().generate(PROMPTS, PARAMS))
    assert results[0].outputs[0].stats.num_accepted_tokens > 10
    assert llm._engine.scheduler.num_preemptions > before
    tiny.assert_all_returned(llm)


def test_rejection_sampling_gives_it_too_and_a_draft_model_forgets_replaced_drafts(llms):
    """The drafter is the target. Where everything is allowed, it is wrong only if its cache is."""
    llm = llms("self", spec=PROBABILISTIC)
    grammar = {"regex": r"the quick brown fox(.|\n){60}"}
    bias = dict.fromkeys(llm._loaded.tokenizer.encode("abcdefgh"), 20)
    greedy = SamplingParams(structured_outputs=grammar, logit_bias=bias, temperature=0, max_tokens=70)
    stats = tiny.complete(llm, [5], greedy).stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 45
    assert essence(llm.generate(PROMPTS[10], PARAMS[10])) == essence(llms().generate(PROMPTS[10], PARAMS[10]))


def test_forced_tokens_are_drafts_and_a_forbidden_draft_ends_the_block(llms):
    llm = llms("scripted")
    forced = SamplingParams(structured_outputs={"choice": ["twelve bytes"]})
    assert tiny.complete(llm, [5], forced).stats.per_position_acceptance_rate == [1, 1, 1]

    # No two of these letters have neighbouring ids, so the scripted drafter's wrong token is forbidden.
    letters = SamplingParams(structured_outputs={"regex": "[acegi]{40}"}, seed=0, max_tokens=31)
    scripted.follow(llm, [6, *tiny.complete(llms(), [6], letters).token_ids], 2)
    stats = tiny.complete(llm, [6], letters).stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens == 20


def test_a_grammar_that_cannot_go_back_runs_without_drafts(llms):
    params = SamplingParams(
        structured_outputs={"grammar": 'start: "<" word ">"\nword[max_tokens=5]: /[a-z]+/'}, seed=0
    )
    done = tiny.complete(llms("scripted"), [5], params)
    assert done.token_ids == tiny.complete(llms(), [5], params).token_ids
    assert re.fullmatch("<[a-z]{1,5}>", done.text)


def test_thinking_may_end_anywhere_in_a_block(llms, monkeypatch):
    """The drafter is always right, so each mask has to follow the drafts before it."""
    monkeypatch.setitem(THINKING, "short", Thinking("(", ")", ()))
    plain, llm, places = llms(), llms("scripted"), set()
    for each in (plain, llm):
        monkeypatch.setattr(each._engine.inputs.reply_formats, "reasoning_parser", "short")
    prompt, [close] = map(llm._loaded.tokenizer.encode, "()")
    for seed in range(32):
        params = SamplingParams(
            structured_outputs={"regex": "[0-9]{6}"}, logit_bias={close: 5}, seed=seed, max_tokens=100
        )
        expected = tiny.complete(plain, prompt, params)
        scripted.follow(llm, prompt + expected.token_ids, 3)
        done = tiny.complete(llm, prompt, params)
        assert done.token_ids == expected.token_ids and re.fullmatch("[0-9]{6}", done.content)
        assert done.stats.num_accepted_tokens == done.stats.num_draft_tokens > 0
        places.add(done.token_ids.index(close) % 4)
    assert len(places) == 4
