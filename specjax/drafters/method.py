"""What a drafting method tells the rest of specjax: how to recognise, load, convert and train its drafter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from specjax.checkpoint import Checkpoint, Tensors
from specjax.config import TrainingConfig
from specjax.drafters.base import DrafterSpec, Setup
from specjax.drafters.formats.reading import Arrays, DrafterConfig
from specjax.drafters.losses import Truth, cross_entropy
from specjax.drafters.tapped import Extras, Guess, Tapped
from specjax.layers.basic import Scope
from specjax.models import Target


class Contents(NamedTuple):
    """What a checkpoint holds, as `specjax inspect` and `specjax convert` need to know it."""

    kind: str  # Such as "a llama target" or "an MTP layer".
    layout: str  # The publisher whose conventions the files follow.
    modules: Any  # The modules that the checkpoint fills, with placeholders for their weights.
    tensors: Tensors  # The checkpoint's tensors, under the names that the modules use.
    spare: str  # A pattern for the tensors that the checkpoint may hold and the modules not use.
    needs: dict[str, Any]  # What a drafter requires of its target.
    rename: Callable[[str], str] = lambda name: name  # From `Checkpoint.tensors` names to the modules'.
    # Given a key of `writing.LAYOUTS` and perhaps a target's name, this returns the config and tensors in
    # that layout. It is None if the checkpoint goes back out in Hugging Face's layout instead.
    in_layout: Callable[[str, str | None], tuple[dict[str, Any], Tensors]] | None = None


class TrainingSetup(NamedTuple):
    """What a drafter that is about to be trained is built from."""

    settings: TrainingConfig
    num_drafts: int
    files: Checkpoint  # The target's checkpoint.
    target: Target
    scope: Scope
    extras: Extras
    unused_token: int  # An id that no prompt contains, which can serve as a mask token.
    init_class: type[DrafterConfig] | None  # The `config_class` of the drafter that `settings.init` names.
    captured_taps: tuple[int, ...] = ()  # The taps of the answers in `settings.traffic`.


class InitialDrafter(NamedTuple):
    """A drafter that is about to be trained."""

    drafter: Tapped  # It has placeholders for its weights, and its own embedding and head.
    config_json: dict[str, Any]
    layout: str | None  # The publisher's layout that it is written in, if any.
    source: str | None  # The checkpoint from which it inherits tensors.
    inherited: Arrays
    # Given the trained weights and the token ids of a reduced head, this returns the tensors to write.
    finish: Callable[[Arrays, np.ndarray | None], Arrays]
    fine_tunes: bool = False  # Whether it starts from a layer that its target was released with.


class Recipe(NamedTuple):
    """How `specjax train` trains a method's drafter."""

    initial_drafter: Callable[[TrainingSetup], InitialDrafter]
    num_drafts: int = 3  # The default N to train for.
    decay: float = 0.8  # Each draft position's loss weighs this much of the one before.
    loss: Callable[[Guess, Truth], Array] = cross_entropy
    added_loss: Callable[[Guess, Truth], Array] | None = None  # A term that `hard_labels` does not replace.
    # Defaults of `drafter_config` that are recorded with a run's settings. A run whose record lacks such a
    # key resumes without it.
    recorded_defaults: tuple[tuple[str, Any], ...] = ()


class Method(NamedTuple):
    """One way of drafting. Only `name` and `prepare` are needed to serve with it."""

    name: str  # The value of "method" in `speculative_config`.
    prepare: Callable[[Setup], DrafterSpec]  # Checks the drafter against its target, and says how to load it.
    # A method with checkpoints of its own gives these two. `contents` gets the target if the user named one.
    recognises: Callable[[Checkpoint], bool] = lambda checkpoint: False
    contents: Callable[[Checkpoint, Target | None], Contents] | None = None
    config_class: type[DrafterConfig] | None = None  # Set if its checkpoints are in the publishers' layouts.
    recipe: Recipe | None = None  # None if specjax cannot train it.
    aliases: tuple[str, ...] = ()  # vLLM's other names for it.
    also_runs_as: tuple[str, ...] = ()  # Other methods that a user may name together with its checkpoints.
    own_setting: str | None = None  # A key of `speculative_config` that is refused with other methods.
    uses_model: bool = True  # Whether "model" in `speculative_config` names a checkpoint.

    @property
    def variant(self) -> str:
        """The name that speculators and `specjax train` use. It tells apart methods that share a `name`."""
        return self.config_class.method if self.config_class else self.name
