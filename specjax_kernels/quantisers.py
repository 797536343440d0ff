"""Rounding weights to the codes and scales of each quantised format. `weights.encode` describes the formats.

Each function takes the groups of weights that share a scale, as the columns of a float32 array that it may
overwrite. It returns their codes, also as columns, and a scale for each group.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

Rounded = tuple[np.ndarray, np.ndarray]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # The values of the codes without a sign bit.


def with_zero_points(scales: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    """Return 32-bit words that hold each scale as a float32, with its zero point in place of the last byte.

    That leaves a scale 16 significant bits, which hold every float16 and every bfloat16 exactly.
    """
    return (scales.astype(np.float32).view(np.uint32) + 128) & np.uint32(0xFFFFFF00) | zero_points


def _pairs(codes: np.ndarray) -> np.ndarray:
    return codes[0::2] | codes[1::2] << 4


def _e2m1_codes(values: np.ndarray) -> np.ndarray:
    sizes, codes = np.abs(values), (values < 0).view(np.uint8) << 3
    for midpoint in (_E2M1[:-1] + _E2M1[1:]) / 2:
        codes += sizes > midpoint
    return _pairs(codes)


def to_int8(groups: np.ndarray, scale_dtype: type = np.float16) -> Rounded:
    scales = (np.abs(groups).max(axis=0) / 127).astype(scale_dtype)
    groups *= 1 / np.maximum(scales.astype(np.float32), 1e-30)
    return np.rint(groups.clip(-127, 127, out=groups), out=groups).astype(np.int8), scales


def to_int4(groups: np.ndarray) -> Rounded:
    low, high = groups.min(axis=0), groups.max(axis=0)
    # The weight of the largest magnitude gets the code -8.
    scales = (np.where(high > -low, high, low) / -8).astype(np.float16)
    groups /= np.where(scales == 0, 1, scales).astype(np.float32)
    return _pairs((np.rint(groups.clip(-8, 7, out=groups), out=groups) + 8).astype(np.uint8)), scales


def to_unsigned(groups: np.ndarray, bits: int) -> Rounded:
    low, high, top = groups.min(axis=0, initial=0), groups.max(axis=0, initial=0), 2**bits - 1
    scales = np.maximum((high - low) / top, 2.0**-24).astype(np.float16).astype(np.float32)
    zero_points = np.rint(-low / scales).clip(0, top)
    codes = (np.rint(groups / scales) + zero_points).clip(0, top).astype(np.uint8)
    return _pairs(codes) if bits == 4 else codes, with_zero_points(scales, zero_points.astype(np.uint8))


def to_mxfp4(groups: np.ndarray) -> Rounded:
    # The largest weight is scaled into (3.5, 7]. Clipping it to 6 loses less than a coarser scale would.
    exponents = np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=0) / 7, 2.0**-120)))
    groups *= np.exp2(-exponents)
    return _e2m1_codes(groups), (exponents + 127).astype(np.uint8)


def to_nvfp4(groups: np.ndarray) -> Rounded:
    """The weights have been divided by their rows' scales, so that none exceeds 6 times 448."""
    scales = (np.abs(groups).max(axis=0) / 6).clip(2.0**-9, 448).astype(jnp.float8_e4m3fn)
    return _e2m1_codes(groups / scales.astype(np.float32)), scales.view(np.uint8)


def to_fp8(groups: np.ndarray) -> Rounded:
    exponents = np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=0) / 448, 2.0**-120)))
    groups *= np.exp2(-exponents)
    return groups.astype(jnp.float8_e4m3fn).view(np.uint8), (exponents + 127).astype(np.uint8)


def to_fp8_scaled(groups: np.ndarray) -> Rounded:
    scales = np.maximum(np.abs(groups).max(axis=0) / 448, np.float32(1e-30))
    return (groups / scales).clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8), scales
