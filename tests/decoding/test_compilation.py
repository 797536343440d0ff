"""What is compiled, how often, and what the compiled round does with memory."""

import jax
import pytest
import tiny

import specjax
from specjax import SamplingParams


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
        target,
        "Hello",
        speculative_config={"model": near, "num_speculative_tokens": 4},
        max_tokens=20,
        ignore_eos=True,
        seed=0,
    )
    rounds = [name for name in compilations if "verify" in name or "propose" in name]
    assert len(rounds) == 3  # Prefill, verify and draft.
    assert len(compilations) <= 6


@pytest.mark.parametrize(
    ("kernels", "drafter", "dtype"),
    tiny.crossed(
        ["auto", "reference"],
        ["near", "eagle3", "dspark"],
        ["bfloat16", "float32"],
        quick=[
            ("auto", "near", "float32"),
            ("auto", "dspark", "bfloat16"),
            ("reference", "eagle3", "bfloat16"),
        ],
    ),
)
def test_the_cache_is_never_copied(llms, kernels, drafter, dtype):
    engine = llms(drafter, kernels=kernels, dtype=dtype, num_gpu_blocks_override=4000)._engine
    runner, programs = engine.runner, engine.runner.programs
    one_layer = runner.state.cache.pages[0].keys[0].nbytes
    row = jax.tree.map(
        lambda rows: rows[0], (runner.state.requests, [c.tables[0] for c in runner.state.caches])
    )
    for lowered in [
        *(
            programs.build("verify", width).lower(*programs.abstract_arguments("verify"))
            for width in programs.token_buckets[::3]
        ),
        programs.build("propose", 1).lower(*programs.abstract_arguments("propose")),
        programs.admit.lower(runner.state, 0, *row, runner.state.wanted[:2]),
    ]:
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes < one_layer / 4
        assert memory.output_size_in_bytes - memory.alias_size_in_bytes < one_layer / 4


def test_the_reference_engine_agrees_with_the_kernels(llms):
    prompts = [tiny.ids(tiny.random_tokens(length)) for length in (40, 3, 17)]
    params = SamplingParams(seed=1, top_p=0.9, top_k=50, frequency_penalty=0.3, max_tokens=30, logprobs=0)
    ours, theirs = (
        llms("near", **kernels).generate(prompts, params) for kernels in ({}, {"kernels": "reference"})
    )
    for [a], [b] in zip(*([result.outputs for result in results] for results in (ours, theirs)), strict=True):
        assert (a.token_ids, a.stats) == (b.token_ids, b.stats)
        assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)
