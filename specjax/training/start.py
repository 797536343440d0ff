"""A new drafter's weights, and the units in which they are trained.

A weight is its parameter times a fixed scale. The scales absorb what differs between targets, such as
the size of each channel of the taps, so that one learning rate suits every tensor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from specjax.checkpoint import tensor_shapes
from specjax.drafters.formats.writing import Arrays
from specjax.drafters.loading import EMBEDDING, HEAD
from specjax.drafters.tapped import Tapped
from specjax.layers.config import DecoderConfig
from specjax.training.answers import Corpus


class Start(NamedTuple):
    params: Arrays
    scales: Arrays


def _rms(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x, dtype=np.float32), axis=axis))


def fresh(drafter: Tapped, frozen: Arrays, corpus: Corpus, seed: int) -> Start:
    config, rng = drafter.config, np.random.default_rng(seed)
    width = config.body.hidden_size
    shapes = {name: shape for name, shape in tensor_shapes(drafter).items() if name not in frozen}
    params: Arrays = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            params[name] = np.full(shape, float("norm" in name))
        elif name.endswith(("down_proj.weight", "markov_w2.weight", "confidence_head.proj.weight")):
            params[name] = np.zeros(shape)
        else:
            params[name] = rng.normal(size=shape) / shape[1] ** 0.5
    [fc], [norm] = tensor_shapes(drafter.fc), tensor_shapes(drafter.norm)
    count = shapes[fc][1] // width
    params[fc] = np.tile(np.eye(width), count) / count**0.5
    body, pairs = (
        config.body,
        count > len(drafter.taps),
    )  # Whether it fuses a token's embedding with one state.
    if (
        pairs
    ):  # Both point at that very token, which the head would then predict. Rotations hide them from it.
        turns = [np.linalg.qr(rng.normal(size=(width, width)))[0] for _ in range(count)]
        params[fc] = np.concatenate(turns, axis=1) / count**0.5
    for name in [name for name in shapes if name.endswith("self_attn.v_proj.weight")]:
        prefix = name.removesuffix("v_proj.weight")
        if (
            shapes[f"{prefix}q_proj.weight"][0] == body.num_attention_heads * body.head_size
        ):  # It has no gates.
            _teach_copying(params, prefix, body)
            if pairs:
                params[f"{prefix}o_proj.weight"] = turns[0].T @ params[f"{prefix}o_proj.weight"] / 4

    # A text's first state is left out: it is an attention sink, thousands of times the size of the rest.
    states = np.concatenate([corpus[index].features[1:-1] for index in range(min(len(corpus), 32))])
    sizes = _rms(states, axis=0).reshape(-1, width)
    if pairs:  # Each has had a norm.
        sizes = np.concatenate([np.ones_like(sizes), sizes / _rms(sizes)])
    sample = frozen[HEAD][:: max(len(frozen[HEAD]) // 4096, 1)].astype(np.float32)
    centred = sample - sample.mean(axis=0)
    scales: Arrays = {name: np.ones(()) for name in shapes}
    scales[fc] = 1 / np.maximum(sizes, np.median(sizes, axis=1, keepdims=True) + 1e-12).ravel()
    scales[norm] = 2 / (_rms(centred) * width**0.5 + 1e-12)  # Logits start with a spread of 2.
    if config.block_drafts is not None:  # A block's stream starts as raw embeddings.
        size = _rms(frozen[EMBEDDING][:: max(len(frozen[EMBEDDING]) // 4096, 1)])
        scales |= {name: size for name in shapes if name.endswith(("o_proj.weight", "down_proj.weight"))}
    if (name := "markov_head.markov_w1.weight") in shapes:  # Similar tokens start out with similar rows.
        table = frozen[EMBEDDING].astype(np.float32)
        table -= table.mean(axis=0)
        leading = table @ np.linalg.eigh(table.T @ table)[1][:, ::-1][:, : config.markov_rank]
        params[name][:, : leading.shape[1]] = leading / (_rms(leading, axis=0) + 1e-12)
        scales["markov_head.markov_w2.weight"] = np.array(2 / config.markov_rank**0.5)
    if (name := "confidence_head.proj.weight") in shapes:
        scales[name] = np.array(width**-0.5)
    return Start(
        *({name: np.asarray(x, np.float32) for name, x in group.items()} for group in (params, scales))
    )


def _teach_copying(params: Arrays, prefix: str, body: DecoderConfig) -> None:
    """Attention starts by passing on what it reads, and every other KV head by finding rows like its own.

    Much of an answer repeats its context, and from a random start that takes long to discover.
    """
    q, k, v, o = (params[f"{prefix}{name}_proj.weight"] for name in "qkvo")
    heads, group = body.kv_heads, body.num_attention_heads // body.kv_heads
    q.reshape(heads, group, body.head_size, -1)[::2] = k.reshape(heads, 1, body.head_size, -1)[::2]
    v[:, body.hidden_size :] = 0  # Where a token's embedding sits beside a state, read the embedding.
    values = v[:, : body.hidden_size].reshape(heads, body.head_size, -1)
    o[:] = values.repeat(group, axis=0).reshape(-1, body.hidden_size).T / group
