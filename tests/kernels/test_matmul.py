"""The Pallas matmuls against NumPy, in interpret mode or on the GPU that there is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pretend import pallas

from specjax_kernels import CARDS, Backend, Norm, Packed, abstract_weight, encode
from specjax_kernels.gpu import numbers
from specjax_kernels.gpu.launch import addressable
from specjax_kernels.weights import decode

pytestmark = pytest.mark.rocm
QUANTISED = ["int8", "fp8", "int4", "mxfp4", "fp8_scaled"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def weight_and_values(outputs, inputs, format):
    weight = Backend.load_weight(
        normal(outputs, inputs) * np.logspace(-2, 0, inputs, dtype=np.float32), format
    )
    return weight, np.asarray(
        decode(weight.data, weight.scales, format, inputs, weight.row_scales), np.float32
    )


PRODUCTS = [
    ("mi300x", 3, 70, 41, "float32", 1e-5),
    ("mi355x", 70, 128, 768, "float32", 1e-5),
    ("r9700", 8, 130, 320, "bfloat16", 1e-2),
    ("mi300x", 300, 200, 192, "bfloat16", 1e-2),
]


@pytest.mark.parametrize(
    ("format", "card", "rows", "outputs", "inputs", "dtype", "tolerance"),
    [
        *((format, *case) for format in QUANTISED for case in PRODUCTS),
        *((format, *case) for format in ("int8_channel", "uint8", "nvfp4") for case in PRODUCTS[::2]),
        # A step of the loop covers a quarter of a group, and then two groups.
        ("uint4_g128", "mi355x", 70, 128, 768, "float32", 1e-5),
        ("uint4_g128", "r9700", 8, 70, 512, "float16", 2e-3),
    ],
)
def test_quantised_products(format, card, rows, outputs, inputs, dtype, tolerance):
    (weight, values), live = weight_and_values(outputs, inputs, format), rows - 1
    x = jnp.asarray(normal(rows, inputs), dtype).at[live:].set(np.nan)
    actual = pallas(card).linear(x, weight, live=jnp.int32(live))
    expected = np.asarray(x[:live], np.float32) @ values.T
    assert (actual.shape, actual.dtype) == ((rows, outputs), dtype)
    assert np.linalg.norm(actual[:live] - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_rows_beyond_float16s_range_meet_four_bit_weights(format):
    weight, values = weight_and_values(64, 96, format)
    x = jnp.asarray(normal(5, 96) * np.array([1e30, 1e6, 1, 1e-20, 0])[:, None], jnp.bfloat16)
    actual = pallas().linear(x, weight, live=jnp.int32(5), dtype=jnp.float32)
    expected = np.asarray(x, np.float64) @ values.T
    assert (np.abs(actual - expected).max(axis=1) <= 2e-3 * np.abs(expected).max(axis=1)).all()


def test_mxfp4_scales_beyond_float16s_range_and_inputs_that_fill_no_whole_step():
    """gpt-oss has scales of 2**9 and more, and 2880 inputs."""
    matrix = normal(64, 2880) * np.logspace(-12, 12, 64, dtype=np.float32)[:, None]
    matrix[:, :32] *= 2.0**20  # The first row of x is 0 there, so the small scales decide its result.
    x = jnp.asarray(normal(5, 2880), jnp.bfloat16).at[0, :32].set(0)
    plain, weight = (ops.load_weight(matrix, "mxfp4") for ops in (Backend(), pallas()))
    expected = Backend.linear(x.astype(jnp.float32), plain, live=jnp.int32(5))
    for ops in (pallas(), pallas(units=1), Backend()):
        actual = ops.linear(x, weight, live=jnp.int32(5), dtype=jnp.float32)
        np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_the_norm_gate_bias_and_residual_go_round_the_kernel(format):
    weight, _ = weight_and_values(40, 64, format)
    options = {"gated": True, "norm": Norm(normal(64), 0.1), "bias": normal(40), "residual": normal(5, 40)}
    actual, expected = (
        ops.linear(normal(5, 128), weight, live=jnp.int32(5), **options) for ops in (pallas(), Backend())
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", *QUANTISED, "uint4", "nvfp4"])
def test_experts_read_only_the_chosen_matrices(format):
    counts, outputs, inputs = np.array([0, 1, 19, 0, 0, 16, 2, 0], np.int32), 70, 96
    (weight, values), x = (
        weight_and_values(len(counts) * outputs, inputs, format),
        normal(counts.sum() + 3, inputs),
    )
    matrices = values.reshape(-1, outputs, inputs)[np.arange(len(counts)).repeat(counts)]
    expected = np.einsum("td,tod->to", x[:-3], matrices)
    np.testing.assert_allclose(
        Backend.grouped_linear(jnp.asarray(x), weight, counts)[:-3], expected, atol=1e-4
    )

    name = next(name for name in ("row_scales", "scales", "data") if getattr(weight, name) is not None)
    array, unused = getattr(weight, name), (counts == 0).repeat(outputs)[:, None]
    nan = np.iinfo(array.dtype).max if array.dtype.kind == "u" else np.nan
    poisoned = dataclasses.replace(weight, **{name: jnp.where(unused, np.array(nan, array.dtype), array)})
    np.testing.assert_allclose(pallas().grouped_linear(x, poisoned, counts)[:-3], expected, atol=1e-4)


@pytest.mark.parametrize("format", ["bfloat16", "int4", "fp8", "uint4_g128", "nvfp4"])
def test_each_group_on_the_cpu_has_the_bits_of_a_plain_product(native, format):
    matrices, x, counts = normal(3, 70, 41), jnp.asarray(normal(6, 41)), jnp.array([2, 0, 3])
    actual = native.grouped_linear(x, native.load_weight(matrices.reshape(-1, 41), format, 3), counts)
    for group, rows in ((0, slice(0, 2)), (2, slice(2, 5))):
        alone = native.linear(x, native.load_weight(matrices[group], format), live=jnp.int32(6))
        np.testing.assert_array_equal(actual[rows], alone[rows])


@pytest.mark.parametrize("format", ["uint4_g128", "uint8_g128"])
def test_reordered_columns_meet_their_own_inputs(native, format):
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(256, dtype=np.int32), (2, 1)), axis=1)
    both = Packed(*encode(normal(80, 256), format), format, 256, order=orders)
    first, second = (dataclasses.replace(both[40 * i : 40 * i + 40], order=orders[i : i + 1]) for i in (0, 1))
    x, counts = jnp.asarray(normal(5, 512)), jnp.array([2, 3])
    options = {"live": jnp.int32(5), "gated": True, "norm": Norm(normal(256), 0.1)}
    plain = Backend.linear(x, Backend.load_weight(first.values(), "float32"), **options)
    grouped = np.concatenate([x[:2, :256] @ first.values().T, x[2:, :256] @ second.values().T])
    for ops, tolerance in ((Backend(), 1e-5), (pallas(), 1e-5), (native, 2e-2)):
        for actual, expected in (
            (ops.linear(x, ops.load_weight(first, format), **options), plain),
            (ops.grouped_linear(x[:, :256], ops.load_weight(both, format, 2), counts), grouped),
        ):
            assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_every_fp8_code_widens_without_the_hardware():
    codes = np.setdiff1d(np.arange(256), [127, 255]).astype(np.uint8)
    values, factor = numbers.from_fp8(CARDS["mi300x"], jnp.asarray(codes))
    np.testing.assert_array_equal(values * factor, codes.view(jnp.float8_e4m3fn).astype(np.float32))


def test_every_bfloat16_rounds_to_the_nearest_fp8_code():
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    values = values[np.abs(values) >= 0]
    expected = values.clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)
    np.testing.assert_array_equal(numbers.to_fp8(jnp.asarray(values)), expected)


def test_arrays_that_32_bit_offsets_would_overflow_are_kept_from_the_kernels():
    ops, x = pallas(), jax.ShapeDtypeStruct((8, 2**14), jnp.bfloat16)
    for outputs, has_kernel in ((2**16, True), (3 * 2**16, False), (5 * 2**16, True)):
        traced = jax.make_jaxpr(lambda x, w: ops.linear(x, w, live=jnp.int32(8)))(
            x, abstract_weight((outputs, 2**14), "int8")
        )
        assert ("pallas_call" in str(traced)) == has_kernel
    pages = [ops.usable_pages(asked, 2**20, 1) for asked in (2000, 3000, 5000)]
    assert pages == [2000, 2046, 5000] and ops.usable_pages(3000, 2**20, 2) == 3000
    assert all(addressable(jax.ShapeDtypeStruct((count + 1, 2**20), np.uint8)) for count in pages)
