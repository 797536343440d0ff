"""Training a served drafter further, on captured answers."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from specjax.checkpoint import Checkpoint, tensor_shapes
from specjax.drafters.formats.reading import EMBEDDING, HEAD, Arrays, read_table, reduced_vocabulary
from specjax.drafters.initial_weights import InitialWeights, rms
from specjax.drafters.method import Recipe
from specjax.drafters.tapped import Extras
from specjax.drafters.versions import Versions
from specjax.engine.startup.loading import ModelSpec
from specjax.layers.basic import Scope
from specjax.training.answers import Corpus
from specjax.training.batches import Rows, rows_in_head
from specjax.training.trainer import Trainer, is_hidden_matrix, muon
from specjax_kernels import Backend

_RATE = 0.003  # The share by which a step changes a matrix, at the peak.
_BATCH_SIZE, _ANCHORS = 4, 128
_EPOCHS = 2  # How often each token of the answers is expected to be an anchor.
_LEAST_STEPS, _MOST_STEPS, _WARM_UP_STEPS = 30, 1000, 5
# A token of a reduced head counts as this much more frequent than it was, since other traffic may need it.
_INCUMBENT_FREQUENCY = 4e-5


class Tuned(NamedTuple):
    weights: Arrays  # They include the head, if its tokens were chosen anew and the checkpoint stores it.
    ids: np.ndarray | None  # The tokens of a reduced head.
    steps: int
    diverged: bool


def fine_tune(
    spec: ModelSpec,
    versions: Versions,
    base: Checkpoint,
    recipe: Recipe,
    corpus: Corpus,
    rate_factor: float,
    deadline: float,
) -> Tuned:
    """Train the version `base`. The rate falls to zero by the last step, or by the `deadline`."""
    target, found, vocab = spec.target, versions.layout.tensors_of(base), spec.layout.vocab_size
    extras = Extras(spec.layout.max_len, target.config.num_hidden_layers, True, True, checkpoint=base)
    drafter = versions.make(Scope(Backend(on_host=spec.layout.ops.on_host), "bfloat16"), extras)
    names = [name for name in tensor_shapes(drafter) if name not in (EMBEDDING, HEAD)]
    weights = {name: found[name].read().astype(np.float32) for name in names}

    ids, new_head = reduced_vocabulary(base.name, versions.config, found), {}
    target_rows = read_table(spec.files, target.tables.head, ids)
    head = found[HEAD].read() if HEAD in found else target_rows
    # A head that was trained has no rows for other tokens, but one that was cut from the target's has.
    if ids is not None and len(ids) < vocab and np.array_equal(head, target_rows):
        old_rows, ids = rows_in_head(ids, vocab), _choose_tokens(corpus.token_counts(vocab), ids)
        head = read_table(spec.files, target.tables.head, ids)
        new_head = {HEAD: head} if HEAD in found else {}
        for name in weights.keys() & drafter.by_head_row:
            weights[name] = np.where(old_rows[ids, None] >= 0, weights[name][old_rows[ids]], 0)
    embedding = (
        found[EMBEDDING].read() if EMBEDDING in found else read_table(spec.files, target.tables.embedding)
    )

    scales = {name: _scale(name, values) for name, values in weights.items()}
    start = InitialWeights({name: values / scales[name] for name, values in weights.items()}, scales)
    frozen = {EMBEDDING: embedding, HEAD: head.astype(drafter.dtype)}
    trainer = Trainer(
        muon(_RATE, _RATE / 2), recipe, drafter, target.tables, start, frozen, jax.devices()[:1]
    )
    steps, diverged = _optimise(
        trainer, Rows(corpus, rows_in_head(ids, vocab), 0), corpus, rate_factor, deadline
    )
    return Tuned(trainer.weights() | new_head, ids, steps, diverged)


def _choose_tokens(counts: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The tokens of a reduced head for traffic with these `counts`, in place of the `old` ones."""
    frequencies = counts / counts.sum()
    frequencies[old] += _INCUMBENT_FREQUENCY
    return np.sort(np.argsort(-frequencies, kind="stable")[: len(old)])


def _scale(name: str, weight: np.ndarray) -> np.ndarray:
    """The unit in which a weight is trained, so that a step changes every tensor by about the same share.

    A matrix has a unit for each input, because some channels of the taps are far larger than the others.
    """
    size = rms(weight) or np.float32(0.01)
    if not is_hidden_matrix(name):
        return np.asarray(2 * size)
    return (np.maximum(rms(weight, axis=0), size / 1000) * weight.shape[1] ** 0.5).astype(np.float32)


def _optimise(
    trainer: Trainer, rows: Rows, corpus: Corpus, rate_factor: float, deadline: float
) -> tuple[int, bool]:
    """Return the number of steps that were run, and whether the loss stopped being finite."""
    anchors = int((corpus.column("top_probs")[:, 0] > 0).sum())
    per_step = _BATCH_SIZE * min(_ANCHORS, anchors / len(rows))
    planned = int(np.clip(_EPOCHS * anchors / per_step, _LEAST_STEPS, _MOST_STEPS))
    step, progress, began = 0, 0.0, 0.0
    while progress < 1:
        rate = rate_factor * min((step + 1) / _WARM_UP_STEPS, 1 - progress)
        loss = trainer.step(rows, range(step * _BATCH_SIZE, (step + 1) * _BATCH_SIZE), _ANCHORS, rate)
        step += 1
        if not math.isfinite(loss):
            return step, True
        began = began or time.time()  # The first step is mostly compilation.
        progress = max(step / planned, (time.time() - began) / (deadline - began) if deadline > began else 1)
    return step, False
