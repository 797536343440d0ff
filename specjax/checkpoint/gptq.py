"""The tensors of GPTQ and of AWQ's GEMM layout, which have the same names.

Both store a matrix transposed, as unsigned codes in 32-bit words, with a scale and a zero point for each
group of inputs. GPTQ fills a word of `qweight` with neighbouring inputs, and AWQ with neighbouring outputs.
"""

from __future__ import annotations

import numpy as np

from specjax.checkpoint.declared import Scheme, unsigned_format
from specjax.checkpoint.packed import Parts, by_rows, span, unpack
from specjax.checkpoint.tensors import FLOATS, TensorInfo, Tensors
from specjax_kernels import BLOCK, ENCODINGS, with_zero_points

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of an AWQ word that holds each of its eight outputs.
_ALL = slice(None)


def _regroup(words: np.ndarray) -> np.ndarray:
    """Turn each row of AWQ's words, one for each input, into the packed rows of its eight outputs."""
    words = np.ascontiguousarray(words).view(np.uint32)
    even, odd = words[:, 0::2], words[:, 1::2]
    # Byte j of these words holds nibble 2j, or nibble 2j + 1, of an even input and of the next one.
    pairs = even & 0x0F0F0F0F | odd << 4 & 0xF0F0F0F0, even >> 4 & 0x0F0F0F0F | odd & 0xF0F0F0F0
    return np.stack([pairs[field % 2].view(np.uint8)[:, field // 2 :: 4] for field in _AWQ_FIELDS], axis=1)


def _awq_codes(qweight: TensorInfo, rows: slice) -> np.ndarray:
    words = qweight.piece((_ALL, slice(rows.start // 8, -(-rows.stop // 8)))).T
    codes = by_rows(_regroup, words).reshape(8 * len(words), -1)
    return codes[rows.start % 8 :][: rows.stop - rows.start]


def gptq_parts(own: Tensors, scheme: Scheme) -> Parts | None:
    """The parts of the module that has the tensors `own`, or None if they do not fit each other."""
    qweight, scales, qzeros = own["qweight"], own["scales"], own.get("qzeros")
    if (qweight.dtype, len(qweight.shape), len(scales.shape)) != ("I32", 2, 2) or scales.dtype not in FLOATS:
        return None
    (count, outputs), is_awq = scales.shape, qweight.shape[1] * 8 == scales.shape[1]
    bits = ENCODINGS[scheme.format].bits
    if qzeros:  # Their shape tells the width for certain, whereas the config's rules may be misread.
        widths = () if qzeros.dtype != "I32" else (4,) if is_awq else (4, 8)
        bits = next((width for width in widths if qzeros.shape == (count, outputs * width // 32)), 0)
    if not bits or not (qzeros if is_awq else qweight.shape[1] == outputs):
        return None
    inputs = qweight.shape[0] * (1 if is_awq else 32 // bits)
    if not (group := span(inputs, count, scheme.group)) or (group % BLOCK and count > 1) or inputs % 2:
        return None

    def read_codes(rows: slice) -> np.ndarray:
        if is_awq:
            return _awq_codes(qweight, rows)
        return by_rows(np.asarray, qweight.piece((_ALL, rows)).T).view(np.uint8)

    def read_scales(rows: slice) -> np.ndarray:
        zeros = unpack(qzeros.read(), bits) if qzeros else np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        if is_awq:
            zeros = zeros.reshape(count, -1, 8)[:, :, _AWQ_FIELDS].reshape(count, -1)
        elif qzeros:  # A zero point of 0, less the offset, was stored as the largest code.
            zeros = (zeros + np.uint8(scheme.zero_offset or 0)) & (2**bits - 1)
        return with_zero_points(scales.piece((_ALL, rows)), zeros[:, rows]).T

    format = unsigned_format(bits, group * (count > 1))
    return Parts((outputs, inputs), format, group, read_codes, read_scales, groups=own.get("g_idx"))
