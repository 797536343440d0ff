"""One seed, one text: whatever the drafter, N, the batch, the prefix cache and preemption."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import scripted
import tiny
from exactness import (
    ON_CPU_KERNELS,
    PROMPTS,
    backend_and_essence,
    check_every_way,
    essence,
    one_by_one,
    together,
)

from specjax import SamplingParams
from specjax_kernels import cpu

pytestmark = ON_CPU_KERNELS
FORMATS = [{"dtype": "float32"}, {"dtype": "bfloat16", "quantization": "int8"}]


DRAFTERS = ["near", "ngram", "scripted", "eagle3", "dflash", "dspark"]
QUICK = [
    *((name, 3, FORMATS[0]) for name in DRAFTERS),
    *((name, num_drafts, FORMATS[1]) for name, num_drafts in zip(DRAFTERS, (7, 1, 7, 1, 7, 7), strict=True)),
]


@pytest.mark.parametrize(
    ("drafter", "num_drafts", "format"), tiny.crossed(DRAFTERS, [1, 3, 7], FORMATS, quick=QUICK), ids=str
)
def test_any_drafter_gives_the_plain_text(llms, drafter, num_drafts, format):
    plain = one_by_one(llms(**format))
    llm = llms(drafter, num_drafts, num_gpu_blocks_override=9, **format)
    if drafter == "scripted":
        for prompt, result in zip(PROMPTS, plain, strict=True):
            text = prompt + result.outputs[0].token_ids
            scripted.follow(llm, text, [token % (num_drafts + 1) for token in text])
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


def test_the_kernels_threads_leave_the_text_alone(llms, target, near, monkeypatch):
    """A process keeps the threads that its first kernel started, so another count needs a new process."""
    expected, threads = essence(one_by_one(llms())), cpu.library.thread_count() + 1
    monkeypatch.setenv("SPECJAX_NUM_THREADS", str(threads))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        description, got = child.submit(backend_and_essence, target, near).result()
    assert f" {threads} threads" in description
    assert got == expected


def test_samples_and_unseeded_requests_differ(llms):
    def texts(llm, **settings):
        params = SamplingParams(max_tokens=12, ignore_eos=True, **settings)
        return [tuple(done.token_ids) for done in llm.generate(tiny.ids(PROMPTS[2]), params)[0].outputs]

    six = texts(llms(), n=6, seed=5)
    assert len(set(six)) == 6
    assert texts(llms("near"), n=6, seed=5) == six
    assert texts(llms(), seed=5) == six[:1]
    assert len({*texts(llms()), *texts(llms()), *texts(llms(), seed=-1), *texts(llms(), seed=-1)}) == 4
