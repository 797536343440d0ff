"""`allowed_token_ids`, `bad_words` and `thinking_token_budget`, with and without drafts."""

import re

import published
import pytest
import scripted
import tiny
import torch
from exactness import ON_CPU_KERNELS, essence

from specjax import InputError, SamplingParams
from specjax.replies.thinking import THINKING, Thinking

pytestmark = [ON_CPU_KERNELS, pytest.mark.usefixtures("one_bucket")]
WORDS = ["a", "bb", "cd", "dcb", "e f"]


@pytest.fixture
def encode(llms):
    return llms()._loaded.tokenizer.encode


@pytest.fixture
def thinking(llms, monkeypatch):
    """thinking(llm) makes a model think between "((" and "))"."""
    monkeypatch.setitem(THINKING, "short", Thinking("((", "))", ()))

    def enable(llm):
        monkeypatch.setattr(llm._engine.inputs.reply_formats, "reasoning_parser", "short")
        return llm

    return enable


@pytest.mark.parametrize("seed", range(4))
def test_greedy_text_is_that_of_transformers(llms, oracle, encode, seed):
    prompt, allowed = [*tiny.random_tokens(9, seed), *encode("!")], encode("abcdef ")
    options = {"max_new_tokens": 40, "prefix_allowed_tokens_fn": lambda *_: allowed, "do_sample": False}
    free = oracle.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    text = llms()._loaded.tokenizer.decode(free).replace(" ", "")
    words = [text[0], text[4:6], text[9:12], *WORDS[1:]]
    banned = [encode(space + word) for word in words for space in ("", " ")]
    expected = oracle.generate(torch.tensor([prompt]), bad_words_ids=banned, **options)[0, len(prompt) :]

    settings = {"temperature": 0, "max_tokens": 40, "allowed_token_ids": allowed}
    assert tiny.complete(llms(), prompt, SamplingParams(**settings)).token_ids == free
    done = tiny.complete(llms(), prompt, SamplingParams(bad_words=words, **settings))
    assert done.token_ids == expected.tolist() != free


def jobs(encode):
    letters = encode("abcdef ")
    settings = [
        {"allowed_token_ids": letters, "repetition_penalty": 1.3, "logprobs": 1},
        {"allowed_token_ids": letters, "bad_words": WORDS},
        {},
        {"allowed_token_ids": [*letters, tiny.EOS], "bad_words": WORDS, "min_tokens": 30, "top_k": 3},
        {"bad_words": WORDS, "structured_outputs": {"regex": "[a-f]{30}"}, "temperature": 0},
        {"allowed_token_ids": letters, "structured_outputs": {"regex": "[a-z]{20}"}},
        {"thinking_token_budget": 25, "ignore_eos": True},
        {"thinking_token_budget": 7, "structured_outputs": {"regex": "[0-9]{20}"}},
        {"thinking_token_budget": 0, "allowed_token_ids": letters},
    ]
    prompts = [tiny.random_tokens(5 + 4 * i) for i in range(len(settings))]
    ends = [encode("((" if "thinking_token_budget" in each else "))") for each in settings]
    return (
        [tiny.ids(prompt + end) for prompt, end in zip(prompts, ends, strict=True)],
        [SamplingParams(seed=i, max_tokens=60, **each) for i, each in enumerate(settings)],
    )


def test_each_rule_holds_in_a_mixed_batch(llms, encode, thinking):
    done = [result.outputs[0] for result in thinking(llms()).generate(*jobs(encode))]
    for index in (0, 1, 3, 4, 5):
        assert re.fullmatch("[a-f ]{20,}", done[index].text)
    for index in (1, 3, 4):
        assert not any(word in done[index].text for word in WORDS)
    assert not re.fullmatch("[a-f ]*", done[2].text)
    assert len(done[3].token_ids) > 30 and [each.finish_reason for each in done[3:6]] == ["stop"] * 3
    assert done[6].token_ids[25:27] == encode("))") and len(done[6].token_ids) == 60
    assert re.fullmatch("[0-9]{20}", done[7].content) and 7 <= len(done[7].reasoning.encode()) < 11
    assert re.fullmatch(r"\)\)[a-f ]{58}", done[8].text)


@pytest.mark.parametrize(
    ("drafter", "num_drafts"),
    tiny.crossed(["near", "suffix", "eagle3", "dflash"], [3, "auto"], quick=[("near", "auto")]),
)
def test_speculation_gives_the_same_text(llms, encode, thinking, drafter, num_drafts):
    llm = thinking(llms(drafter, num_drafts, num_gpu_blocks_override=12))
    before, results = llm._engine.scheduler.num_preemptions, llm.generate(*jobs(encode))
    assert essence(results) == essence(thinking(llms()).generate(*jobs(encode)))
    assert sum(result.outputs[0].stats.num_accepted_tokens for result in results) > 10
    assert llm._engine.scheduler.num_preemptions > before
    tiny.assert_all_returned(llm)


@pytest.mark.slow
def test_the_gpu_kernels_give_the_same_text(llms, encode, thinking):
    prompts, params = (each[-6:] for each in jobs(encode))
    llm = thinking(llms("near", card="r9700", max_num_seqs=2, max_num_batched_tokens=16))
    assert essence(llm.generate(prompts, params)) == essence(thinking(llms()).generate(prompts, params))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["standard", "block"])
def test_rejection_sampling_obeys_them_with_a_drafter_that_lacks_the_allowed_tokens(llms, rule):
    llm = llms("eagle3", spec={"draft_sample_method": "probabilistic", "rejection_sample_method": rule})
    allowed = sorted(set(range(10, tiny.VOCAB)) - set(published.DRAFT_IDS))[:3]
    params = SamplingParams(allowed_token_ids=allowed, max_tokens=60, seed=0, temperature=2)
    done = tiny.complete(llm, [5], params)
    assert set(done.token_ids) == set(allowed) and done.stats.num_draft_tokens > 0


def test_a_drafter_drafts_only_allowed_tokens(llms, encode):
    """The drafter is the target, so it is right exactly if it obeys the same bans."""
    params = SamplingParams(allowed_token_ids=encode("abcdef"), bad_words=["a"], seed=0, max_tokens=41)
    stats = tiny.complete(llms("self"), [5], params).stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens == 30


@pytest.mark.parametrize("budget", range(20, 24))
def test_a_budget_may_run_out_anywhere_in_a_block(llms, encode, thinking, monkeypatch, budget):
    """The drafter knows only the unlimited text. Rounds run ahead, except near the end of the budget."""
    plain, llm = thinking(llms()), thinking(llms("scripted"))
    prompt, settings = encode("((so"), {"seed": 1, "max_tokens": 100, "ignore_eos": True}
    unlimited = tiny.complete(plain, prompt, SamplingParams(**settings)).token_ids
    scripted.follow(llm, prompt + unlimited, 3)
    guided, guide = [], llm._engine.runner.guide
    monkeypatch.setattr(llm._engine.runner, "guide", lambda *args: (guided.append(args), guide(*args)))

    limited = SamplingParams(thinking_token_budget=budget, **settings)
    done, thought = tiny.complete(llm, prompt, limited), unlimited[: budget - len("so")] + encode("))")
    assert done.token_ids[: len(thought)] == thought
    assert done.token_ids == tiny.complete(plain, prompt, limited).token_ids
    assert 0 < len(guided) <= 5


@pytest.mark.parametrize(
    ("opening", "expected"),
    [("((", "((xxx))x"), (" \n((", " \n((xxx))x"), ("((x))", "((x))xxxxx"), ("so ((", "so ((xxxxx")],
)
def test_only_thinking_that_begins_the_reply_is_counted(llms, encode, thinking, opening, expected):
    budget = thinking(llms())._engine.prepare([5], SamplingParams(thinking_token_budget=3)).thinking_budget
    output = []
    for token in encode(opening.ljust(len(expected), "x")):
        output.append((budget and budget.forced_token) or token)
        budget = budget and budget.after(output[-1])
    assert output == encode(expected)


def test_a_dead_end_aborts_only_its_own_sample(llms, encode):
    stuck = SamplingParams(allowed_token_ids=encode("a"), bad_words=["aaaaa"])
    for llm in (llms(), llms("self")):
        failed, fine = llm.generate(["x", "x"], [stuck, SamplingParams(ignore_eos=True)])
        assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("aaaa", "abort")
        assert "bad_words bans every token" in failed.outputs[0].error
        assert fine.outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_token_ids": [tiny.VOCAB]}, "allowed_token_ids has the token id 260"),
        ({"allowed_token_ids": [tiny.EOS], "min_tokens": 1}, "leaves no token"),
        ({"allowed_token_ids": []}, "allowed_token_ids=.* is not valid"),
        ({"bad_words": [" "]}, "bad_words has ' ', which is blank"),
        ({"bad_words": ["x" * 9000]}, "bad_words has 18001 tokens"),
        ({"thinking_token_budget": -2}, "thinking_token_budget=-2 is not valid"),
        ({"detokenize": False, "stop": "a"}, "need detokenize=True"),
    ],
)
def test_mistakes_are_named(llms, settings, message):
    with pytest.raises(InputError, match=message):
        llms().generate("x", SamplingParams(**settings))
