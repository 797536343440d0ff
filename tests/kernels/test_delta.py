"""Gated DeltaNet against transformers' recurrence, on ragged passes. Unused state is NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from pretend import pallas
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from specjax_kernels import Backend, DeltaParams, DeltaState, Steps

KEY_HEADS, HEADS, DIM, WIDE, TAPS, RING = 2, 4, 16, 64, 4, 10
CHANNELS = 2 * KEY_HEADS * DIM + HEADS * WIDE
# A new prompt, an idle slot, a block after accepted drafts, a later chunk, and a draft model's step.
SETTLED, COUNTS = np.array([0, 9, 21, 18, 5]), np.array([37, 0, 8, 19, 1])
LENGTHS, SETTLES = np.array([37, 11, 34, 37, 8]), np.array([37, 9, 27, 37, 5])


def recurrence(x, params):
    """The outputs, and the matrices after them."""
    x = torch.tensor(x)
    mixed = torch.conv1d(
        x[None, :, :CHANNELS].mT, torch.tensor(params.taps.T[:, None]), padding=TAPS - 1, groups=CHANNELS
    )
    q, k, v = torch.nn.functional.silu(mixed[..., : len(x)]).mT.split(
        [KEY_HEADS * DIM] * 2 + [HEADS * WIDE], dim=2
    )
    strength, step = x[None, :, CHANNELS:].chunk(2, dim=2)
    fade = torch.tensor(params.rates) * torch.nn.functional.softplus(step + torch.tensor(params.biases))
    heads = q.unflatten(2, (-1, DIM)), k.unflatten(2, (-1, DIM)), v.unflatten(2, (-1, WIDE))
    out, state = torch_recurrent_gated_delta_rule(
        *heads, g=fade, beta=strength.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return out[0].numpy(), state[0].numpy()


def check(ops, dtype=np.float32, tolerance=2e-5):
    rng = np.random.default_rng(0)
    texts = rng.normal(size=(5, 37, CHANNELS + 2 * HEADS)).astype(np.float32)
    texts[3, :, :-HEADS] = np.abs(texts[3, 0, :-HEADS]) + 5  # One key, written in full again and again.
    texts = texts.astype(dtype).astype(np.float32)
    params = DeltaParams(
        *(
            np.float32(x)
            for x in (
                rng.normal(size=(TAPS, CHANNELS)) / 2,
                -np.logspace(-3, 1, HEADS),
                rng.normal(size=HEADS),
            )
        )
    )
    matrices = np.full((2, 6, HEADS, DIM, WIDE), np.nan, np.float32)
    history = np.full((2, 6, RING, texts.shape[2]), np.nan, np.float32)
    for slot in range(1, 5):
        matrices[1, slot] = recurrence(texts[slot, : SETTLED[slot]], params)[1]
        kept = np.arange(SETTLED[slot] - TAPS + 1, LENGTHS[slot] - COUNTS[slot])
        history[1, slot, kept % RING] = texts[slot, kept]
    x = np.concatenate(
        [
            *(text[end - n : end] for text, n, end in zip(texts, COUNTS, LENGTHS, strict=True)),
            history[0, 0, :3],
        ]
    )
    steps = Steps(*map(jnp.asarray, (np.cumsum(COUNTS) - COUNTS, COUNTS, LENGTHS, SETTLED, SETTLES)))
    out, state = jax.jit(ops.delta_net)(
        x.astype(dtype), params, DeltaState(matrices, history.astype(dtype)), jnp.int32(1), steps
    )

    for slot, (start, count, length, _, settles) in enumerate(zip(*map(np.asarray, steps), strict=True)):
        expected = recurrence(texts[slot, :length], params)[0][length - count :]
        np.testing.assert_allclose(
            np.float32(out[start : start + count]), expected, rtol=jnp.finfo(dtype).eps, atol=tolerance
        )
        matrices[1, slot] = recurrence(texts[slot, :settles], params)[1]
    np.testing.assert_allclose(state.matrices, matrices, rtol=jnp.finfo(dtype).eps, atol=tolerance)
    np.testing.assert_array_equal(np.float32(state.history), history)


def test_the_reference():
    check(Backend())


def test_the_cpu_kernel(native):
    check(native)


@pytest.mark.rocm
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (jnp.bfloat16, 2e-2)])
def test_the_pallas_kernel(dtype, tolerance):
    check(pallas(), dtype, tolerance)
