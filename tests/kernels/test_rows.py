import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from specjax_kernels import Backend, Norm, stored_bytes
from specjax_kernels.weights import FORMATS, decode, encode

REFERENCE = Backend()
ROUND_ACTIVATIONS = [format for format in FORMATS if "int" in format or "fp4" in format]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rounds_to_bfloat16(ops, format):
    return format == "bfloat16" and "avx512bf16" in ops.description


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format", "error"),
    [
        ("float32", 0),
        ("float16", 3e-4),
        ("bfloat16", 2e-3),
        ("int8", 6e-3),
        ("mxfp4", 0.12),
        ("int4", 0.1),
        ("fp8", 0.03),
        ("fp8_scaled", 0.03),
        ("int8_channel", 7e-3),
        ("uint4_g128", 0.11),
        ("uint8", 6e-3),
        ("nvfp4", 0.1),
    ],
)
def test_a_format_keeps_its_precision_and_size(format, error):
    matrix = normal(40, 96) * np.logspace(-2, 2, 40, dtype=np.float32)[:, None]
    matrix[3] = 0
    weight = REFERENCE.load_weight(matrix, format)
    values = np.asarray(decode(weight.data, weight.scales, format, 96, weight.row_scales), np.float32)
    assert relative_error(values, matrix) <= error
    assert not values[3].any()
    assert sum(part.nbytes for part in encode(matrix, format)) == stored_bytes(matrix.shape, format)


def test_mxfp4_is_the_ocp_format():
    matrix = normal(8, 64)
    data, scales = encode(matrix, "mxfp4")
    factors = np.repeat(scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), 32, axis=1)
    codes = np.stack([data & 15, data >> 4], axis=-1).reshape(8, 64)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(
        values, (matrix / factors).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    )
    np.testing.assert_array_equal(decode(data, scales, "mxfp4", 64), values * factors)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(192, 128), (70, 41), (450, 1160)])
def test_linear_matches_the_reference(native, format, outputs, inputs):
    """The largest matrix has several slabs and chunks, of which the last are cut short."""
    tolerance = 0.01 if format in ROUND_ACTIVATIONS else 2e-3 if rounds_to_bfloat16(native, format) else 5e-6
    matrix, live = normal(outputs, inputs) / inputs**0.5, jnp.int32(53)
    for width, options in [
        (inputs, {}),
        (inputs, {"norm": Norm(normal(inputs), 1e-2), "bias": normal(outputs)}),
        (2 * inputs, {"gated": True, "residual": normal(56, outputs)}),
    ]:
        actual, expected = (
            ops.linear(normal(56, width), ops.load_weight(matrix, format), live=live, **options)[:53]
            for ops in (native, REFERENCE)
        )
        assert relative_error(actual, expected) < tolerance


def test_bfloat16_products_lose_nothing_but_the_rounding_of_activations(native):
    matrix, x = normal(70, 300).astype(ml_dtypes.bfloat16), normal(53, 300)
    seen = x.astype(ml_dtypes.bfloat16) if rounds_to_bfloat16(native, "bfloat16") else x
    actual = native.linear(x, native.load_weight(matrix, "bfloat16"), live=jnp.int32(53))
    assert relative_error(actual, seen.astype(float) @ matrix.astype(float).T) < 1e-6


@pytest.mark.parametrize("format", ROUND_ACTIVATIONS)
def test_quantised_linear_is_exact_on_activations_that_need_no_rounding(native, format):
    x = np.random.default_rng(0).integers(-63, 64, (5, 64)).astype(np.float32)
    x[:, ::16], x[:, 1::16] = 127, -127  # No two neighbours add up to more, which AVX2 would scale for.
    actual, expected = (
        ops.linear(x, ops.load_weight(normal(64, 64), format), live=jnp.int32(5))
        for ops in (native, REFERENCE)
    )
    assert relative_error(actual, expected) < 1e-6


def test_the_largest_products_do_not_overflow(native):
    x = np.array([[1.0] * 64, [-1.0] * 64, [1, 0.993] * 32], np.float32)
    actual = native.linear(x, native.load_weight(np.ones((64, 64), np.float32), "int8"), live=jnp.int32(3))
    np.testing.assert_allclose(actual, x @ np.ones((64, 64)), rtol=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch(native, format):
    weight, x, norm = native.load_weight(normal(130, 96), format), normal(101, 96), Norm(normal(96), 1e-6)
    whole = np.asarray(native.linear(x, weight, live=jnp.int32(101), norm=norm))
    for count in [*range(1, 15), 49, 97]:
        part = native.linear(np.roll(x, -3, axis=0), weight, live=jnp.int32(count), norm=norm)
        np.testing.assert_array_equal(np.asarray(part)[:count], whole[3 : 3 + count])


@pytest.mark.parametrize("format", FORMATS)
def test_embed_matches_the_reference(native, format):
    tokens, matrix = jnp.arange(70)[::-1], normal(70, 41) * np.logspace(-6, 1, 70, dtype=np.float32)[:, None]
    actual, expected = (
        ops.embed(tokens, ops.load_weight(matrix, format), jnp.float32, live=jnp.int32(70))
        for ops in (native, REFERENCE)
    )
    np.testing.assert_array_equal(actual, expected)


def test_rms_norm_matches_the_reference(native):
    actual, expected = (
        ops.rms_norm(normal(9, 41), Norm(normal(41), 0.1), live=jnp.int32(9)) for ops in (native, REFERENCE)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize(("dim", "pairs"), [(12, 6), (64, 32), (64, 5)])
@pytest.mark.parametrize("normed", [False, True])
def test_split_heads_matches_the_reference(native, dim, pairs, normed):
    norms = (Norm(normal(dim), 0.1), Norm(normal(dim, seed=1), 0.1)) if normed else None
    args = normal(9, 10 * dim), jnp.arange(9) * 911, jnp.asarray(np.logspace(0, -4, pairs))
    actual, expected = (
        ops.split_heads(*args, live=jnp.int32(9), kv_heads=2, dim=dim, norms=norms)
        for ops in (native, REFERENCE)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
