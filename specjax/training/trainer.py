"""The compiled steps of training, data-parallel over every device of every process."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.checkpoint import with_arrays
from specjax.config import TrainingConfig
from specjax.drafters.formats.reading import Arrays
from specjax.drafters.initial_weights import InitialWeights
from specjax.drafters.losses import Truth
from specjax.drafters.method import Recipe
from specjax.drafters.tapped import Tapped
from specjax.models import Tables
from specjax.outputs import SpeculationStats
from specjax.training.batches import Row, Rows

Params = dict[str, Array]


class Progress(NamedTuple):
    """Everything that a training checkpoint holds, besides the number of the step."""

    params: Params
    optimizer: Any


def is_hidden_matrix(name: str) -> bool:
    """Whether Muon updates this tensor. Adam takes the others."""
    return bool(re.search(r"(\bfc|layers.*proj)\.weight", name))


def muon(rate: optax.ScalarOrSchedule, adam_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    def hidden_matrices(params: Any) -> Any:
        axes = optax.contrib.MuonDimensionNumbers(1, 0)
        return {name: axes if is_hidden_matrix(name) else None for name in params}

    return optax.contrib.muon(
        rate,
        # "aol" needs few Newton-Schulz steps. On a CPU, five would cost as much as the gradients.
        ns_steps=3,
        preconditioning="aol",
        weight_decay=0.05,
        adam_b2=0.99,
        adam_learning_rate=adam_rate,
        muon_weight_dimension_numbers=hidden_matrices,
    )


def make_optimizer(settings: TrainingConfig, rate_factor: float) -> optax.GradientTransformation:
    """The optimiser, whose rate warms up over 4% of the steps and then falls linearly to zero.

    `rate_factor` scales the default learning rate, but not a rate that the user gave.
    """
    warm = max(settings.steps // 25, 1)
    decay = max(settings.steps - warm, 1)

    def schedule(peak: float) -> optax.Schedule:
        return lambda step: peak * jnp.minimum((step + 1) / warm, (settings.steps - step) / decay).clip(max=1)

    if settings.optimizer == "adamw":
        return optax.adamw(schedule(settings.learning_rate or rate_factor * 6e-4), b2=0.95, weight_decay=0)
    peak = settings.learning_rate or rate_factor * 0.012
    return muon(schedule(peak), schedule(peak / 2))


class Trainer:
    """A drafter's parameters and optimiser state, with the compiled steps that train and evaluate them."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        recipe: Recipe,
        drafter: Tapped,
        tables: Tables,
        start: InitialWeights,
        frozen: Arrays,
        devices: Sequence[Any],
    ) -> None:
        """`drafter` has placeholders for its weights. `frozen` has its fixed embedding and head."""
        self._recipe, self._drafter, self._tables = recipe, drafter, tables
        self._optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
        self._mesh = Mesh(np.array(devices), ("data",))
        everywhere = NamedSharding(self._mesh, P())
        self._fixed = jax.device_put((start.scales, frozen), everywhere)
        begin = jax.jit(
            lambda params: Progress(params, self._optimizer.init(params)), out_shardings=everywhere
        )
        self.progress: Progress = begin(jax.device_put(start.params, everywhere))
        self._step = jax.jit(self._update, donate_argnums=0, out_shardings=everywhere)
        self._count_accepted = jax.jit(lambda *args: self._sharded(*args)[1], out_shardings=everywhere)

    def step(self, rows: Rows, numbers: range, anchors: int, rate: float = 1) -> Array:
        """Train on the rows with these `numbers` in the shuffled stream, and return the loss.

        Each row gets that many `anchors`, and the optimiser's learning rate is multiplied by `rate`.
        """
        batch = self._load(lambda index: rows.sampled(numbers[index], anchors), len(numbers))
        self.progress, loss = self._step(self.progress, self._fixed, batch, np.float32(rate))
        return loss

    def acceptance(self, held_out: Rows) -> SpeculationStats:
        """The statistics that greedy decoding of the held-out answers would report.

        As in the engine, each round starts where the one before it ended.
        """
        rounds, count, num_drafts = [], self._mesh.size, self._recipe.num_drafts
        for first in range(0, len(held_out), count):
            rows = [held_out.whole(first + index) for index in range(count)]
            batch = self._load(rows.__getitem__, count)
            accepted = np.asarray(self._count_accepted(self.progress.params, self._fixed, batch))
            for row, lengths in zip(rows, accepted, strict=True):
                anchor = 0
                while anchor < len(lengths):
                    if row.remaining[anchor]:
                        by_position = tuple(int(k < lengths[anchor]) for k in range(num_drafts))
                        rounds.append(SpeculationStats(1, num_drafts, by_position))
                    anchor += lengths[anchor] + 1
        return SpeculationStats.total(rounds)

    def weights(self) -> Arrays:
        """The drafter's weights, which are the parameters times their scales."""
        scales = self._fixed[0]
        return {name: np.asarray(x) * np.asarray(scales[name]) for name, x in self.progress.params.items()}

    def _load(self, rows: Callable[[int], Row], count: int) -> Row:
        """Put a batch of `count` rows on the devices. Each process reads only its own devices' rows."""
        sharding = NamedSharding(self._mesh, P("data"))
        spans = sharding.addressable_devices_indices_map((count,)).values()
        ours = [rows(index) for index in sorted(i for span in spans if span for i in range(count)[span[0]])]
        return jax.tree.map(
            lambda *arrays: jax.make_array_from_process_local_data(sharding, np.stack(arrays)), *ours
        )

    def _update(self, progress: Progress, fixed: Any, batch: Row, rate: Array) -> tuple[Progress, Array]:
        loss_and_gradients = jax.value_and_grad(lambda params: self._sharded(params, fixed, batch)[0])
        loss, gradients = loss_and_gradients(progress.params)
        updates, optimizer = self._optimizer.update(gradients, progress.optimizer, progress.params)
        return Progress(optax.tree.add_scale(progress.params, rate, updates), optimizer), loss

    def _sharded(self, params: Params, fixed: Any, batch: Row) -> tuple[Array, Array]:
        """The mean loss over all devices, and the number of accepted drafts at each anchor."""

        def on_one_device(params: Params, fixed: Any, batch: Row) -> tuple[Array, Array]:
            scales, frozen = fixed
            weights_by_name = frozen | {name: x * scales[name] for name, x in params.items()}
            drafter = with_arrays(self._drafter, weights_by_name)
            score = functools.partial(self._score, drafter)
            # The experts' grouped product takes no batch axis, so such a drafter scores one row at a time.
            routes = getattr(drafter.config.body, "num_experts", 0)
            losses, weights, accepted = jax.lax.map(score, batch) if routes else jax.vmap(score)(batch)
            loss, weight = jax.lax.psum((losses.sum(), weights.sum()), "data")
            return loss / jnp.maximum(weight, 1e-9), accepted

        specs: dict[str, Any] = {"in_specs": (P(), P(), P("data")), "out_specs": (P(), P("data"))}
        return jax.shard_map(on_one_device, mesh=self._mesh, **specs)(params, fixed, batch)

    def _score(self, drafter: Tapped, row: Row) -> tuple[Array, Array, Array]:
        """A row's summed loss, its summed weight, and the number of accepted greedy drafts at each anchor."""
        loss = total = jnp.float32(0)
        standing, accepted = row.remaining > 0, 0 * row.remaining
        for index, guess in enumerate(drafter.unroll(self._tables, row.texts, self._recipe.num_drafts)):
            at, within = row.texts.anchors + index + 1, row.remaining > index
            truth = Truth(row.labels[at], row.top_ids[at], row.top_probs[at].astype(jnp.float32))
            weight = within * self._recipe.decay**index
            each = sum(term(guess, truth) for term in (self._recipe.loss, self._recipe.added_loss) if term)
            loss, total = loss + (weight * each).sum(), total + weight.sum()
            standing &= within & (guess.best == truth.label)
            accepted += standing
        return loss, total, accepted
