"""A drafter that knows the text in advance, and is right for exactly as many tokens as a test says."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.drafters import DrafterSpec
from specjax.drafters.method import Method


class Scripted(nnx.Module):
    """Texts are told apart by their first token. The carry sums tap 0 over the rows that were kept."""

    taps = (0,)
    cache_spec = None
    default_drafts = 3
    uses_pick = False

    def __init__(self, vocab, width, max_len):
        self.vocab, self.width = vocab, width
        # NumPy arrays are sent anew with each call, so a test can rewrite them between requests.
        self.texts = nnx.Variable(np.zeros((vocab, max_len), np.int32))
        self.right = nnx.Variable(np.zeros((vocab, max_len), np.int32))

    def follow(self, text, right):
        """`right` is one count, or one for each length of the text."""
        self.texts.get_value()[text[0], : len(text)] = text
        self.right.get_value()[text[0], : len(text)] = right

    def new_carry(self, num_slots):
        return jnp.zeros((num_slots, self.width))

    def observe(self, memory, context, seen):
        kept = seen.rows.mask & (seen.rows.offsets < seen.kept[seen.rows.slots])
        rows = jnp.where(kept[:, None], seen.hidden.taps[0], 0)
        return memory._replace(
            carry=memory.carry + jax.ops.segment_sum(rows, seen.rows.slots, len(seen.kept))
        )

    def propose(self, memory, context, draft, pick, width):
        name, length, step = context.tokens[:, :1], context.length[:, None], jnp.arange(draft.tokens.shape[1])
        tokens = self.texts.get_value()[name, length + step]
        # Only one draft is wrong: those after it are right again, and must fall with it.
        wrong = step == self.right.get_value()[name, length]
        grades = jnp.where(step < draft.counts[:, None], 7, draft.grades)  # Sure of itself, right or wrong.
        return draft._replace(
            tokens=jnp.where(wrong, (tokens + 1) % self.vocab, tokens), grades=grades
        ), memory


def prepare(setup):
    config = setup.target.config
    drafter = Scripted(config.vocab_size, config.hidden_size, config.context_length)
    return DrafterSpec(drafter, lambda: drafter)


METHOD = Method("scripted", prepare)


def follow(llm, text, right):
    llm._engine.runner.wait()
    llm._loaded.models.drafter.follow(text, right)
