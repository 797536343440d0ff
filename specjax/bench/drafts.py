"""Tools for comparing drafters: with each other at a fixed N, and with other implementations by logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from specjax.config import EngineConfig
from specjax.decoding.round import Models
from specjax.drafters import Candidates, Context, Draft, Memory, Observed
from specjax.engine import LoadedModel, model_spec
from specjax.layers.cache import Cache, CachePass
from specjax.layers.ragged import Ragged


def with_default_drafts(target: str | Path, **speculative: Any) -> dict[str, Any]:
    """Return a `speculative_config` whose N is fixed at the drafter's default.

    Under automatic N, acceptance depends on timing, so two runs could not be compared.
    """
    layout = model_spec(EngineConfig.of(model=target, speculative_config=speculative)).layout
    return speculative | {"num_speculative_tokens": layout.default_drafts}


def draft_logits(
    loaded: LoadedModel, text: Sequence[int], anchors: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the drafter's logits `[anchor, N, V]` and confidences `[anchor, N]` under teacher forcing.

    `anchors` are positions in `text`. At each, the target reads the text before the anchor, and the drafter
    then drafts as if each of its drafts had been the text's next token.
    """
    layout, tokens = loaded.layout, jnp.asarray(text)
    layout = replace(layout, max_drafts=layout.default_drafts or layout.max_drafts)

    def force(
        anchor: Array, draft: Draft, step: Any, logits: Any, rows: Ragged, confidence: Array | None = None
    ) -> Draft:
        """Stand in for the sampler: record a step's logits, and leave the text's tokens as the drafts."""
        if confidence is not None:
            draft = draft._replace(confidence=draft.confidence.at[0, step].set(confidence[0]))
        if isinstance(logits, Candidates):
            scores = logits.logits_after(tokens[anchor + step, None])[:, 0]
            blank = jnp.full((len(scores), layout.vocab_size), -jnp.inf)
            logits = jnp.put_along_axis(blank, logits.ids, scores, axis=1, inplace=False)
        assert draft.probs is not None
        return draft._replace(probs=draft.probs.at[0, step].set(logits if jnp.ndim(step) else logits[0]))

    @jax.jit
    def run(models: Models, anchor: Array) -> tuple[Array, Array]:
        target, drafter = models
        assert drafter is not None
        target_cache, *drafter_caches = (
            Cache.for_one(layout.ops, spec, len(text), layout.max_drafts) for spec in layout.caches
        )
        rows = Ragged.pack(anchor[None], len(text))
        step = CachePass(layout.ops, target_cache, rows)
        seen = Observed(rows, step.positions, target(tokens, step, drafter.taps), rows.counts)
        context = Context(target, step.commit(rows.counts), tokens[None], anchor[None] + 1)
        memory = Memory(drafter_caches[0] if drafter_caches else None, drafter.new_carry(1))
        memory = drafter.observe(memory, context, seen)
        count = layout.max_drafter_drafts
        following = tokens[anchor + 1 + jnp.arange(count)][None]
        probs = jnp.zeros((1, count, layout.vocab_size))
        blank = Draft(following, jnp.full(1, count), probs, jnp.ones((1, count)), 0 * following)
        draft, _ = drafter.propose(memory, context, blank, partial(force, anchor), 1)
        assert draft.probs is not None
        return draft.probs[0], draft.confidence[0]

    logits, confidence = zip(*(run(loaded.models, jnp.int32(anchor)) for anchor in anchors), strict=True)
    return np.stack(logits), np.stack(confidence)
