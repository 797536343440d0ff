"""Requests of every kind, and every way to run them."""

from unittest import mock

import jax
import pytest
import tiny

from specjax import LLM, SamplingParams
from specjax_kernels import select_backend

ON_CPU_KERNELS = pytest.mark.skipif(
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
JOBS = list(zip(PROMPTS, PARAMS, strict=True))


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


def drafts_and_results(llm, prompts, params):
    """The drafts of every round, and the results. Random drafters are seldom right, so the former matter."""
    runner, drafts = llm._engine.runner, []
    launch = runner.run

    def record(*args):
        report, draft = launch(*args), jax.device_get(runner.state.draft)
        drafts.extend(
            tokens[:count].tolist() for tokens, count in zip(draft.tokens, draft.counts, strict=True)
        )
        return report

    with mock.patch.object(runner, "run", record):
        return drafts, llm.generate(prompts, params)


def assert_alike(results, expected, stats=True):
    """The same tokens and ranks, and logprobs that differ by rounding alone."""
    for ours, theirs in zip(results, expected, strict=True):
        [a], [b] = ours.outputs, theirs.outputs
        assert a.token_ids == b.token_ids
        assert a.stats == b.stats or not stats
        for x, y in zip(
            [*(a.logprobs or []), *(ours.prompt_logprobs or [])[1:]],
            [*(b.logprobs or []), *(theirs.prompt_logprobs or [])[1:]],
            strict=True,
        ):
            assert [(token, entry.rank) for token, entry in x.items()] == [
                (token, entry.rank) for token, entry in y.items()
            ]
            assert [entry.logprob for entry in x.values()] == pytest.approx(
                [entry.logprob for entry in y.values()], abs=1e-4
            )


def one_by_one(llm):
    return [llm.generate(tiny.ids(prompt), params)[0] for prompt, params in JOBS]


def together(llm):
    return llm.generate([tiny.ids(prompt) for prompt in PROMPTS], PARAMS)


def backend_and_essence(target, drafter):
    """For a child process: the description of its backend, and the essence of a drafted batch."""
    config = {"model": str(drafter), "num_speculative_tokens": 3}
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}
    llm = LLM(target, speculative_config=config, dtype="float32", **sizes)
    return select_backend().description, essence(together(llm))


def check_every_way(llm, expected):
    """The engine's cache holds one long request, so a batch has to preempt."""
    assert essence(one_by_one(llm)) == expected
    for prompt, params, plain in zip(PROMPTS, PARAMS, expected, strict=True):
        llm.generate(tiny.ids(prompt), params)
        [warm] = llm.generate(tiny.ids(prompt), params)
        assert essence([warm]) == [plain]
        most = len(prompt) - (2 if llm._loaded.layout.num_snapshots else 1)
        assert warm.num_cached_tokens == (0 if params.prompt_logprobs else max(most, 0) // 16 * 16)
    llm.reset_prefix_cache()
    before = llm._engine.scheduler.num_preemptions
    results = together(llm)
    assert essence(results) == expected
    assert llm._engine.scheduler.num_preemptions > before
    tiny.assert_all_returned(llm)
    return [result.outputs[0].stats for result in results]
