"""What is compiled, how often, and what the compiled round does with memory."""

import functools
import sys

import amd
import jax
import published
import pytest
import tiny

import specjax
from specjax import SamplingParams
from specjax.bench.drafts import draft_logits
from specjax.engine import loading
from specjax_kernels.gpu import PallasBackend, attention


def test_a_warm_engine_compiles_nothing(target, near, compilations):
    jax.clear_caches()
    llm = specjax.LLM(target, speculative_config={"model": near}, quantization="int8")
    llm.warm_up()
    assert 8 <= len(compilations) <= 40
    compilations.clear()
    varied = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 2**40, "n": 3},
        {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {4: 1}, "min_tokens": 3},
        {"logprobs": 20, "prompt_logprobs": 2, "stop": "a", "stop_token_ids": range(128)},
    ]
    for count in (1, 2, 5, 30):
        prompts = [tiny.ids(tiny.random_tokens(1 + (37 * i + count) % 120)) for i in range(count)]
        for settings in varied:
            llm.generate(prompts, SamplingParams(**settings))
    assert compilations == []


def test_one_generate_compiles_only_what_it_uses(target, near, compilations):
    jax.clear_caches()
    specjax.generate(
        target, "Hello", speculative_config={"model": near}, max_tokens=20, ignore_eos=True, seed=0
    )
    rounds = [name for name in compilations if "verify" in name or "propose" in name]
    assert len(rounds) == 3  # Prefill, verify and draft.
    assert len(compilations) <= 6


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("drafter", "dtype"),
    [("near", "bfloat16"), ("near", "float32"), ("eagle3", "bfloat16"), ("dspark", "bfloat16")],
)
def test_the_cache_is_never_copied(llms, kernels, drafter, dtype):
    engine = llms(drafter, kernels=kernels, dtype=dtype, num_gpu_blocks_override=4000)._engine
    runner, plan = engine.runner, engine.scheduler.blank_plan()
    one_layer = runner.state.cache.pages.keys[0].nbytes
    row = jax.tree.map(lambda rows: rows[0], (runner.state.requests, [c.table for c in runner.state.caches]))
    for lowered in [
        *(
            runner._verify.lower(width, runner._weights, runner.state, plan)
            for width in runner.token_buckets[::3]
        ),
        runner._propose.lower(1, runner._weights, runner.state),
        runner._admit.lower(runner.state, 0, *row, 0),
    ]:
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes < one_layer / 4
        assert memory.output_size_in_bytes - memory.alias_size_in_bytes < one_layer / 4


class PretendGpu(PallasBackend):
    """The GPU's dtypes, sizes and kernel, on the CPU."""

    def free_memory(self):
        return 1 << 30


class Interpreted(PretendGpu):
    paged_attention = staticmethod(functools.partial(attention.paged_attention, interpret=True))


@pytest.mark.parametrize(("dtype", "near_tie", "accepted"), [("float32", 1e-4, 1), ("bfloat16", 0.2, 0.6)])
def test_the_gpu_path_in_interpret_mode(target, oracle, monkeypatch, dtype, near_tie, accepted):
    monkeypatch.setattr(loading, "select_backend", lambda reference: Interpreted(on_host=False))
    llm = specjax.LLM(
        target, speculative_config={"model": target}, dtype=dtype, max_num_seqs=2, max_num_batched_tokens=10
    )
    assert llm._engine.runner.state.cache.pages.keys.dtype == dtype
    prompts = [tiny.random_tokens(length) for length in (21, 4)]
    results = llm.generate(
        [tiny.ids(p) for p in prompts], SamplingParams(temperature=0, max_tokens=25, ignore_eos=True)
    )
    for prompt, [done] in zip(prompts, (result.outputs for result in results), strict=True):
        logits = tiny.logits_of(oracle, prompt + done.token_ids[:-1])[len(prompt) - 1 :]
        assert (logits.max(1) - logits[range(25), done.token_ids]).max() < near_tie
        assert done.stats.num_accepted_tokens / done.stats.num_draft_tokens >= accepted


@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        *((arch, None) for arch in amd.WAVEFRONT),
        *zip(
            amd.WAVEFRONT,
            ["speculators-eagle3-window", "zlab-non-causal-window", "speculators-dspark-rnn"],
            strict=True,
        ),
    ],
)
def test_the_whole_round_lowers_for_rocm_without_host_callbacks(
    target, near, deep, monkeypatch, arch, case, tmp_path
):
    if case:
        target, near = deep, published.save(case, tmp_path / case)
    monkeypatch.setattr(loading, "select_backend", lambda reference: PretendGpu(on_host=False))
    engine = specjax.LLM(target, speculative_config={"model": near}, quantization="int8")._engine
    runner = engine.runner
    assert len(runner.token_buckets) + len(runner.request_buckets) <= 30
    args = jax.eval_shape(lambda tree: tree, (runner._weights, runner.state, engine.scheduler.blank_plan()))
    for lowered in (
        amd.lower(runner._verify, 40, *args, arch=arch),
        amd.lower(runner._propose, 8, *args[:2], arch=arch),
    ):
        assert "callback" not in lowered.as_text()
        kernels = amd.compile_kernels(lowered, arch, tmp_path)
        assert {(code.uses_matrix_units, code.spills) for code in kernels} == {(True, 0)}


@pytest.mark.parametrize("case", ["speculators-eagle3", "speculators-dspark-gated"])
def test_tapped_drafters_in_the_gpus_dtypes(deep, monkeypatch, tmp_path, case):
    monkeypatch.setattr(loading, "select_backend", lambda reference: Interpreted(on_host=False))
    llm = specjax.LLM(deep, speculative_config={"model": published.save(case, tmp_path)}, max_num_seqs=1)
    logits, _ = draft_logits(llm._parts, published.TEXT, published.ANCHORS)
    assert abs(logits[..., published.DRAFT_IDS] - published.recorded(case)).mean() < 0.05


def test_the_reference_engine_agrees_with_the_kernels(llms):
    prompts = [tiny.ids(tiny.random_tokens(length)) for length in (40, 3, 17)]
    params = SamplingParams(seed=1, top_p=0.9, top_k=50, frequency_penalty=0.3, max_tokens=30, logprobs=0)
    ours, theirs = (
        llms("near", **kernels).generate(prompts, params) for kernels in ({}, {"kernels": "reference"})
    )
    for [a], [b] in zip(*([result.outputs for result in results] for results in (ours, theirs)), strict=True):
        assert (a.token_ids, a.stats) == (b.token_ids, b.stats)
        assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)
