"""The weights from which a new drafter's training starts, and the units in which they are trained.

Each weight is a trained parameter times a fixed scale. The scales absorb what differs between targets, such
as the size of each channel of the taps, so that one learning rate suits every tensor. A method adds rules of
its own in `Tapped.starts_at_zero` and `Tapped.adjust_initial_weights`.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np

from specjax.checkpoint import Tensors, tensor_shapes
from specjax.drafters.formats.reading import EMBEDDING, HEAD, Arrays
from specjax.drafters.tapped import Tapped
from specjax.layers.config import DecoderConfig


class InitialWeights(NamedTuple):
    params: Arrays
    scales: Arrays


def rms(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x, dtype=np.float32), axis=axis))


def principal_components(embedding: np.ndarray, count: int) -> np.ndarray:
    """Each token's leading `count` components, scaled to 1, so that similar tokens get similar rows."""
    table = embedding.astype(np.float32)
    table -= table.mean(axis=0)
    leading = table @ np.linalg.eigh(table.T @ table)[1][:, ::-1][:, :count]
    return leading / (rms(leading, axis=0) + 1e-12)


def matching_tensors(tensors: Tensors, drafter: Tapped) -> Arrays:
    """The tensors of another checkpoint that fit the drafter by name and shape, except the frozen tables."""
    shapes = tensor_shapes(drafter)
    names = [name for name, info in tensors.items() if shapes.get(name) == info.shape]
    return {name: tensors[name].read().astype(np.float32) for name in names if name not in (EMBEDDING, HEAD)}


def initial_weights(drafter: Tapped, frozen: Arrays, states: np.ndarray, seed: int) -> InitialWeights:
    """Draw the parameters and choose their scales.

    `frozen` has the target's embedding and head, and `states` is a sample of the taps, a row for each token.
    """
    body, rng = drafter.config.body, np.random.default_rng(seed)
    width = body.hidden_size
    shapes = {name: shape for name, shape in tensor_shapes(drafter).items() if name not in frozen}
    params: Arrays = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            params[name] = np.full(shape, float("norm" in name))
        elif name.endswith(drafter.starts_at_zero):
            params[name] = np.zeros(shape)
        else:
            params[name] = rng.normal(size=shape) / shape[1] ** 0.5

    # `fc` starts as a sum of its inputs: the taps, or a token's embedding and one state. An embedding and a
    # state both point at that same token, which the head would then predict, so they are rotated first.
    [fc], [norm] = tensor_shapes(drafter.fc), tensor_shapes(drafter.norm)
    count = shapes[fc][1] // width
    fuses_embedding = count > len(drafter.taps)
    squares = [np.eye(width)] * count
    if fuses_embedding:
        squares = [np.linalg.qr(rng.normal(size=(width, width)))[0] for _ in range(count)]
    params[fc] = np.concatenate(squares, axis=1) / count**0.5
    for name in [name for name in shapes if name.endswith("self_attn.v_proj.weight")]:
        prefix = name.removesuffix("v_proj.weight")
        # Gated attention has twice the rows in its query projection, and keeps its random start.
        if shapes[f"{prefix}q_proj.weight"][0] == body.num_attention_heads * body.head_size:
            _start_copying(params, prefix, body)
            if fuses_embedding:
                params[f"{prefix}o_proj.weight"] = squares[0].T @ params[f"{prefix}o_proj.weight"] / 4

    sizes = rms(states, axis=0).reshape(-1, width)
    if fuses_embedding:  # Both inputs have been through a norm.
        sizes = np.concatenate([np.ones_like(sizes), sizes / rms(sizes)])
    sample = frozen[HEAD][:: max(len(frozen[HEAD]) // 4096, 1)].astype(np.float32)
    scales: Arrays = {name: np.ones(()) for name in shapes}
    scales[fc] = 1 / np.maximum(sizes, np.median(sizes, axis=1, keepdims=True) + 1e-12).ravel()
    # With this scale, the logits start with a standard deviation of 2.
    scales[norm] = 2 / (rms(sample - sample.mean(axis=0)) * width**0.5 + 1e-12)
    drafter.adjust_initial_weights(params, scales, frozen[EMBEDDING])
    return InitialWeights(*jax.tree.map(lambda x: np.asarray(x, np.float32), (params, scales)))


def _start_copying(params: Arrays, prefix: str, body: DecoderConfig) -> None:
    """Make an attention layer pass on the values that it reads, and every other KV head seek similar rows.

    Much of an answer repeats its context, and from a random start that takes long to discover.
    """
    q, k, v, o = (params[f"{prefix}{name}_proj.weight"] for name in "qkvo")
    heads, group = body.kv_heads, body.num_attention_heads // body.kv_heads
    q.reshape(heads, group, body.head_size, -1)[::2] = k.reshape(heads, 1, body.head_size, -1)[::2]
    v[:, body.hidden_size :] = 0  # Where a token's embedding sits beside a state, read the embedding.
    values = v[:, : body.hidden_size].reshape(heads, body.head_size, -1)
    o[:] = values.repeat(group, axis=0).reshape(-1, body.hidden_size).T / group
