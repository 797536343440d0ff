"""One seed, one text: whatever the drafter, N, the batch, the prefix cache and preemption."""

import pytest
import scripted
import tiny

from specjax import SamplingParams
from specjax_kernels import select_backend

pytestmark = pytest.mark.skipif(
    not select_backend().skips_padding, reason="bit-exact only on the CPU kernels"
)

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 30, "prompt_logprobs": 1},
    {"temperature": 1.3, "min_p": 0.05, "repetition_penalty": 1.3, "logit_bias": {7: 3.0}},
    {"temperature": 0, "frequency_penalty": -0.4, "presence_penalty": 0.8},
    {"temperature": 0.5, "min_tokens": 20, "stop_token_ids": range(100, 140)},
]
PARAMS = [
    SamplingParams(**s, seed=i, max_tokens=45, ignore_eos=True, logprobs=2) for i, s in enumerate(SETTINGS)
]
PROMPTS = [tiny.random_tokens(length) for length in (33, 1, 47, 16, 70, 21)]
FORMATS = [{"dtype": "float32"}, {"dtype": "bfloat16", "quantization": "int8"}]


def essence(results):
    """Everything but the statistics. The logprobs must have the same bits too."""
    return [
        (
            result.prompt_logprobs,
            done.token_ids,
            done.text,
            done.logprobs,
            done.finish_reason,
            done.stop_reason,
        )
        for result in results
        for done in result.outputs
    ]


def one_by_one(llm):
    return [llm.generate(tiny.ids(prompt), params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def together(llm):
    return llm.generate([tiny.ids(prompt) for prompt in PROMPTS], PARAMS)


def check_every_way(llm, expected):
    """The engine's cache holds one long request, so a batch has to preempt."""
    assert essence(one_by_one(llm)) == expected
    for prompt, params, plain in zip(PROMPTS, PARAMS, expected, strict=True):
        llm.generate(tiny.ids(prompt), params)
        [warm] = llm.generate(tiny.ids(prompt), params)
        assert essence([warm]) == [plain]
        assert warm.num_cached_tokens == (0 if params.prompt_logprobs else (len(prompt) - 1) // 16 * 16)
    llm.reset_prefix_cache()
    before = llm._engine.scheduler.num_preemptions
    results = together(llm)
    assert essence(results) == expected
    assert llm._engine.scheduler.num_preemptions > before
    tiny.assert_all_returned(llm)
    return [result.outputs[0].stats for result in results]


@pytest.mark.parametrize("format", FORMATS, ids=["float32", "int8"])
@pytest.mark.parametrize("depth", [1, 3, 7])
@pytest.mark.parametrize("drafter", ["near", "ngram", "scripted", "eagle3", "dflash", "dspark"])
def test_any_drafter_gives_the_plain_text(llms, drafter, depth, format):
    plain = one_by_one(llms(**format))
    llm = llms(drafter, depth, num_gpu_blocks_override=9, **format)
    if drafter == "scripted":
        for prompt, result in zip(PROMPTS, plain, strict=True):
            text = prompt + result.outputs[0].token_ids
            scripted.follow(llm, text, [token % (depth + 1) for token in text])
    stats = check_every_way(llm, essence(plain))
    assert 0 < sum(s.num_accepted_tokens for s in stats) < sum(s.num_draft_tokens for s in stats)


@pytest.mark.parametrize("format", [*FORMATS, {"dtype": "bfloat16"}, {"quantization": "mxfp4"}], ids=str)
def test_plain_decoding_does_not_depend_on_the_load(llms, format):
    expected = essence(one_by_one(llms(**format)))
    assert all(len(set(tokens)) > 5 for _, tokens, *_ in expected)
    assert essence(together(llms(**format))) == expected
    check_every_way(llms(num_gpu_blocks_override=9, **format), expected)


def test_greedy_drafts_give_the_plain_text_too(llms):
    llm = llms("near", spec={"draft_sample_method": "greedy"})
    assert essence(together(llm)) == essence(one_by_one(llms()))


@pytest.mark.parametrize("rule", ["standard", "block"])
def test_rejection_sampling_is_repeatable_and_exact_when_greedy(llms, rule):
    llm = llms("near", spec={"draft_sample_method": "probabilistic", "rejection_sample_method": rule})
    batched, plain = essence(together(llm)), essence(one_by_one(llms()))
    assert essence(one_by_one(llm)) == batched
    assert [ours == theirs for ours, theirs in zip(batched, plain, strict=True)][:2] == [True, False]
    assert batched[4] == plain[4]


def test_samples_and_unseeded_requests_differ(llms):
    def texts(llm, **settings):
        params = SamplingParams(max_tokens=12, ignore_eos=True, **settings)
        return [tuple(done.token_ids) for done in llm.generate(tiny.ids(PROMPTS[2]), params)[0].outputs]

    six = texts(llms(), n=6, seed=5)
    assert len(set(six)) == 6
    assert texts(llms("near"), n=6, seed=5) == six
    assert texts(llms(), seed=5) == six[:1]
    assert len({*texts(llms()), *texts(llms()), *texts(llms(), seed=-1), *texts(llms(), seed=-1)}) == 4
