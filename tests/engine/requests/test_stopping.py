"""Output ends exactly where plain decoding ends it, wherever that falls in a block."""

import dataclasses

import pytest
import scripted
import tiny

from specjax import SamplingParams
from specjax_kernels import select_backend

pytestmark = pytest.mark.skipif(
    not select_backend().skips_padding, reason="bit-exact only on the CPU kernels"
)

NUM_DRAFTS, PROMPT = 3, tiny.random_tokens(13)
# Printable ASCII, with no token twice: each token and each substring then stops at one known place.
BASE = {"seed": 3, "max_tokens": 14, "logprobs": 3, "presence_penalty": 2, "temperature": 0.3}
BASE |= {"logit_bias": dict.fromkeys(range(4, 98), 50), "repetition_penalty": 2}


@pytest.fixture(scope="module")
def whole(llms):
    done = tiny.complete(llms(), PROMPT, SamplingParams(**BASE))
    assert len(set(done.text)) == len(done.token_ids) == 14
    return done


@pytest.fixture(params=range(NUM_DRAFTS + 1), ids=lambda right: f"{right}-right")
def both(request, llms, whole):
    """Run plainly and with drafts, check that the two agree, and return the completion."""
    plain, drafted = llms(), llms("scripted", NUM_DRAFTS)
    scripted.follow(drafted, PROMPT + whole.token_ids, request.param)

    def run(**settings):
        params = SamplingParams(**BASE | settings)
        expected, deltas = (
            tiny.complete(plain, PROMPT, params),
            list(drafted.stream(tiny.ids(PROMPT), params)),
        )
        done = deltas[-1].completion
        assert dataclasses.replace(done, stats=expected.stats) == expected
        assert "".join(delta.text for delta in deltas) == done.text
        assert [token for delta in deltas for token in delta.token_ids] == done.token_ids
        assert [entry for delta in deltas for entry in delta.logprobs] == done.logprobs
        if "min_tokens" not in settings:
            assert all(len(delta.token_ids) == request.param + 1 for delta in deltas[1:-1])
            assert done.logprobs == whole.logprobs[: len(done.token_ids)]
        tiny.assert_all_returned(drafted)
        return done

    return run


def test_max_tokens(both, whole):
    for count in range(1, 14):
        done = both(max_tokens=count)
        assert (done.token_ids, done.text, done.finish_reason) == (
            whole.token_ids[:count],
            whole.text[:count],
            "length",
        )


def test_a_stop_id(both, whole):
    for at, token in enumerate(whole.token_ids):  # At the last place it ties with max_tokens, and wins.
        done = both(stop_token_ids=[token, whole.token_ids[-1]])
        assert (done.token_ids, done.text) == (whole.token_ids[: at + 1], whole.text[:at])
        assert (done.finish_reason, done.stop_reason) == ("stop", token)


@pytest.mark.parametrize("size", [1, 3, 6])
def test_a_stop_string_within_and_across_blocks(both, whole, size):
    for at in range(15 - size):
        stop = whole.text[at : at + size]
        done = both(stop=stop)
        assert (done.token_ids, done.text) == (whole.token_ids[: at + size], whole.text[:at])
        assert (done.finish_reason, done.stop_reason) == ("stop", stop)


def test_the_first_stop_wins(both, whole):
    text = whole.text
    assert both(stop=[text[1:8], text[5:7]]).stop_reason == text[5:7]
    assert both(stop=text[5:7], stop_token_ids=[whole.token_ids[7]]).stop_reason == text[5:7]
    assert both(stop=text[5:8], stop_token_ids=[whole.token_ids[6]]).text == text[:6]
    assert both(stop=text[5:8], max_tokens=7).text == text[:7]
    assert both(stop=text[5:8], include_stop_str_in_output=True).text == text[:8]
    assert both(stop_token_ids=whole.token_ids[5], include_stop_str_in_output=True).text == text[:6]


def test_min_tokens_masks_a_stop_at_each_place(both, whole):
    for at in range(1, 10):
        token = whole.token_ids[at]
        assert both(stop_token_ids=[token], min_tokens=at).token_ids == whole.token_ids[: at + 1]
        later = both(stop_token_ids=[token], min_tokens=at + 1).token_ids
        assert later[:at] == whole.token_ids[:at] and later[at] != token
        assert both(stop=whole.text[at], min_tokens=at + 1).text == whole.text


def test_the_end_of_text_stops_unless_ignored(llms):
    def run(**settings):
        done = tiny.complete(
            llms("self"), PROMPT, SamplingParams(logit_bias={tiny.EOS: 100}, max_tokens=9, **settings)
        )
        return len(done.token_ids), done.token_ids[-1], done.finish_reason, done.stop_reason

    assert run() == (1, tiny.EOS, "stop", None)
    assert run(min_tokens=6) == (7, tiny.EOS, "stop", None)
    assert run(ignore_eos=True) == (9, tiny.EOS, "length", None)


@pytest.mark.parametrize(
    ("drafter", "max_len"),
    tiny.crossed(
        ["self", "near", "ngram", "eagle3", "dflash", "dspark"],
        [48, 41],
        quick=[("self", 48), ("near", 41), ("ngram", 48), ("eagle3", 41), ("dflash", 48), ("dspark", 41)],
    ),
)
def test_prompts_near_the_context_limit(llms, drafter, max_len):
    plain, llm = llms(), llms(drafter, 7, max_model_len=max_len, num_gpu_blocks_override=3)
    for room in range(1, 11):
        prompt, settings = (
            tiny.random_tokens(max_len - room),
            {"seed": room, "ignore_eos": True, "logprobs": 1},
        )
        done = tiny.complete(llm, prompt, SamplingParams(max_tokens=100, **settings))
        expected = tiny.complete(plain, prompt, SamplingParams(max_tokens=room, **settings))
        assert dataclasses.replace(done, stats=expected.stats) == expected
    tiny.assert_all_returned(llm)


def test_a_drafter_with_a_shorter_context_drafts_until_it_ends(llms):
    plain, llm = llms(), llms("self", spec={"max_model_len": 32})
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True, logprobs=1)
    for length in (5, 27, 29, 30, 31, 32, 33, 60):
        prompt = tiny.random_tokens(60)[:length]
        done, expected = tiny.complete(llm, prompt, params), tiny.complete(plain, prompt, params)
        assert dataclasses.replace(done, stats=expected.stats) == expected
        assert done.stats.num_accepted_tokens == done.stats.num_draft_tokens
        assert done.stats.num_draft_tokens + done.stats.num_drafts in (
            max(31 - length, 0),
            max(32 - length, 0),
        )
    assert llm.generate(tiny.ids(prompt), params)[0].num_cached_tokens == 48
    tiny.assert_all_returned(llm)


def test_without_detokenizing_there_are_only_ids(llms):
    settings = {"seed": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 1}
    plain, bare = (
        tiny.complete(llms(), [5], SamplingParams(detokenize=on, **settings)) for on in (True, False)
    )
    assert plain.text and (bare.text, bare.content, bare.token_ids) == ("", "", plain.token_ids)
    assert {entry.decoded_token for position in bare.logprobs for entry in position.values()} == {None}
