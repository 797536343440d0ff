"""The Pallas kernel compiles for AMD's GPUs and fits them. This says nothing of its speed."""

import functools
import sys

import amd
import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from specjax_kernels import KVPages, Sequences
from specjax_kernels.gpu.attention import paged_attention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")

CASES = {  # Tokens, heads, KV heads, head size, pages.
    "qwen3-8b-decode": (1, 32, 8, 128, 1000),
    "qwen3-8b-verify-over-64-GB": (64, 32, 8, 128, 30_000),
    "smollm2-prefill": (512, 9, 3, 64, 1000),
    "head-size-96": (8, 32, 32, 96, 100),
}


@pytest.mark.parametrize("arch", amd.WAVEFRONT)
@pytest.mark.parametrize("case", CASES)
def test_attention_compiles_and_fits(arch, case, tmp_path):
    tokens, heads, kv_heads, dim, pages = CASES[case]
    cache = KVPages(*(Shape(shape, jnp.bfloat16) for shape in KVPages.shapes(36, pages, kv_heads, dim)))
    seqs = Sequences(Shape((24, 100), jnp.int32), *[Shape((24,), jnp.int32)] * 3)
    args = Shape((tokens, heads, dim), jnp.bfloat16), cache, Shape((), jnp.int32), seqs
    lowered = amd.lower(jax.jit(functools.partial(paged_attention, scale=0.1)), *args, arch=arch)
    [code] = amd.compile_kernels(lowered, arch, tmp_path)
    assert code.uses_matrix_units
    assert code.spills == 0
    assert code.lds_bytes <= amd.LDS_LIMIT[arch]
