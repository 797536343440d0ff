"""The Pallas kernels compile for AMD's GPUs and fit them. This says nothing of their speed."""

import dataclasses
import functools

import amd
import inner_loops
import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from specjax_kernels import (
    DeltaParams,
    DeltaState,
    KVPages,
    Mask,
    Sequences,
    Steps,
    abstract_weight,
    simulate_card,
)

pytestmark = amd.MARKS

ATTENTION = {  # Heads, KV heads, head size (of a latent cache, two); then tokens, cache and mask.
    "smollm2-prefill": (9, 3, 64, 512, "bfloat16", Mask()),
    "qwen3-8b-decode": (32, 8, 128, 1, "bfloat16", Mask()),
    "qwen3-8b-block": (32, 8, 128, 16, "fp8", Mask(causal=False)),
    "qwen3.5-27b": (24, 4, 256, 8, "bfloat16", Mask()),
    "qwen3.6-35b": (16, 2, 256, 1, "fp8", Mask()),
    "qwen3.5-122b-prefill": (32, 2, 256, 4096, "bfloat16", Mask()),
    "gemma-4-31b-sliding": (32, 16, 256, 8, "fp8", Mask(window=1024)),
    "gemma-4-31b-full": (32, 4, 512, 8, "bfloat16", Mask()),
    "gemma-4-26b-sliding": (16, 8, 256, 512, "fp8", Mask(window=1024)),
    "gemma-4-26b-full-prefill": (16, 2, 512, 512, "fp8", Mask()),
    "gpt-oss-sliding": (64, 8, 64, 8, "fp8", Mask(window=128)),
    "gpt-oss-prefill": (64, 8, 64, 512, "bfloat16", Mask()),
    "kimi-latent": (16, 1, (64, 512), 8, "bfloat16", Mask()),
    "minimax-m3-sparse": (16, 1, 128, 32, "bfloat16", Mask(lone=True)),
    "minimax-m3": (64, 4, 128, 256, "bfloat16", Mask()),
}
MATRICES = {  # Experts, outputs and inputs; then rows and format.
    "smollm2-qkv": (None, 960, 576, 1, "int8"),
    "qwen3-8b-head": (None, 151936, 4096, 8, "int8"),
    "qwen3-8b-down": (None, 4096, 12288, 256, "fp8"),
    "qwen3.5-27b-gate-up": (None, 34816, 5120, 32, "mxfp4"),
    "gemma-4-31b-down": (None, 5376, 21504, 8, "int4"),
    "qwen3.6-35b-experts": (256, 1024, 2048, 64, "bfloat16"),
    "qwen3.5-122b-experts": (256, 3072, 1024, 32768, "mxfp4"),
    "gemma-4-26b-experts": (128, 2816, 704, 64, "int8"),
    "deepseek-v3-experts": (32, 7168, 2048, 64, "fp8_scaled"),
    "gpt-oss-120b-experts": (128, 5760, 2880, 32, "mxfp4"),
    "kimi-experts": (384, 4096, 7168, 64, "int4"),
    "minimax-m3-experts": (128, 6144, 6144, 4096, "fp8"),
    "qwen3-32b-awq-prefill": (None, 5120, 25600, 512, "uint4_g128"),
    "qwen3.6-35b-nvfp4-experts": (256, 2048, 512, 32768, "nvfp4"),
    "qwen2.5-32b-desc-act": (None, 5120, 27648, 32, "uint4_g128"),
}


def check(card, function, args, folder):
    ops, placement = simulate_card(card, 1)
    lowered = amd.lower(jax.jit(functools.partial(function, ops)), *args, placement=placement)
    [main] = (code for code in amd.assert_kernels_fit(lowered, ops.card, folder) if code.uses_matrix_units)
    return main


@pytest.mark.parametrize("card", amd.NAMES)
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_compiles_and_fits(card, case, tmp_path):
    heads, kv_heads, dim, tokens, dtype, mask = ATTENTION[case]
    dims = dim if isinstance(dim, tuple) else (dim,)
    dtype = simulate_card(card, 1)[0].cache_dtype(dtype)
    cache = KVPages(*(Shape(shape, dtype) for shape in KVPages.shapes(36, 30_000, kv_heads, *dims)))
    seqs = Sequences(Shape((24, 2000), jnp.int32), *[Shape((24,), jnp.int32)] * 3)
    args = Shape((tokens, heads, sum(dims)), jnp.bfloat16), cache, Shape((), jnp.int32), seqs
    args += (Shape((heads,), jnp.float32) if "gpt-oss" in case else None,)  # The sinks, and then the scales.
    args += (Shape((2, kv_heads), jnp.float32) if dtype == jnp.uint8 else None,)
    check(card, lambda ops, *args: ops.paged_attention(*args, scale=0.1, mask=mask), args, tmp_path)


@pytest.mark.parametrize("card", amd.NAMES)
@pytest.mark.parametrize("case", MATRICES)
def test_matmul_compiles_and_fits(card, case, tmp_path):
    experts, outputs, inputs, rows, format = MATRICES[case]

    def multiply(ops, x, weight, counts):
        return ops.grouped_linear(x, weight, counts) if experts else ops.linear(x, weight, live=counts[0])

    weight = abstract_weight(((experts or 1) * outputs, inputs), format)
    weight = dataclasses.replace(weight, order=Shape((1, inputs), jnp.int32) if "desc-act" in case else None)
    check(
        card,
        multiply,
        (Shape((rows, inputs), jnp.bfloat16), weight, Shape((experts or 1,), jnp.int32)),
        tmp_path,
    )


@pytest.mark.parametrize("card", amd.NAMES)
@pytest.mark.parametrize("format", inner_loops.FORMATS)
def test_the_matmuls_inner_loop_keeps_up_with_the_memory(card, format, tmp_path):
    args = Shape((8, 4096), jnp.bfloat16), abstract_weight(inner_loops.MATRIX, format), Shape((), jnp.int32)
    code = check(card, lambda ops, x, weight, live: ops.linear(x, weight, live=live), args, tmp_path)
    assert 1 < inner_loops.operations_a_weight(card, 8, code.assembly) <= inner_loops.budget(card, format)


@pytest.mark.parametrize("card", amd.NAMES)
def test_block_scores_compile_and_fit(card, tmp_path):
    cache = KVPages(*(Shape(shape, jnp.bfloat16) for shape in KVPages.shapes(57, 30_000, 1, 64, 64)))
    seqs = Sequences(Shape((24, 2000), jnp.int32), *[Shape((24,), jnp.int32)] * 3)
    args = Shape((8, 4, 128), jnp.bfloat16), cache, Shape((), jnp.int32), seqs
    check(card, lambda ops, *args: ops.block_scores(*args, block=128), args, tmp_path)


@pytest.mark.parametrize("card", amd.NAMES)
def test_delta_net_compiles_and_fits(card, tmp_path):
    channels, heads = 10240, 48  # Qwen3.5-27B's.
    params = DeltaParams(*(Shape(shape, jnp.float32) for shape in ((4, channels), (heads,), (heads,))))
    state = DeltaState(
        Shape((48, 96, heads, 128, 128), jnp.float32), Shape((48, 96, 10, channels + 2 * heads), jnp.bfloat16)
    )
    x, steps = Shape((8, channels + 2 * heads), jnp.bfloat16), Steps(*[Shape((64,), jnp.int32)] * 5)
    check(
        card,
        lambda ops, *args: ops.delta_net(*args),
        (x, params, state, Shape((), jnp.int32), steps),
        tmp_path,
    )
