"""Loading, converting and training for every method whose checkpoints come in the publishers' layouts.

Such a method supplies a subclass of `DrafterConfig` and a subclass of `Tapped`. `PublishedFormat` turns that
pair into a `Method`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint import Checkpoint
from specjax.drafters.base import DrafterSpec, Setup
from specjax.drafters.formats import reading, writing
from specjax.drafters.formats.reading import EMBEDDING, HEAD, Arrays, DrafterConfig, drafter_tensors
from specjax.drafters.initial_weights import matching_tensors
from specjax.drafters.loading import build_spec
from specjax.drafters.method import Contents, InitialDrafter, Method, TrainingSetup
from specjax.drafters.tapped import Extras, Tapped
from specjax.drafters.versions import FileLayout
from specjax.errors import InputError, suggest
from specjax.layers.basic import Scope
from specjax.models import FINAL, Target

log = logging.getLogger("specjax")


class PublishedFormat(NamedTuple):
    """The checkpoints of one method: the class that reads their config, and the module that they fill."""

    config_class: type[DrafterConfig]
    module_class: Callable[[Any, Scope, Extras], Tapped]

    def method(self, name: str | None = None, **fields: Any) -> Method:
        """The entry for `METHODS`. `name` is vLLM's, if that differs from speculators'."""
        name = name or self.config_class.method
        return Method(name, self.prepare, self.recognises, self.contents, self.config_class, **fields)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        if declared := checkpoint.config.get("speculators_model_type"):
            return declared == self.config_class.method
        return self.config_class.recognises(checkpoint)

    def prepare(self, setup: Setup) -> DrafterSpec:
        given = setup.config
        if given.model is None:
            raise InputError(f'The {given.method} method needs a "model": a drafter trained for this target.')
        checkpoint = setup.open(given.model)
        name = checkpoint.name
        if not self.recognises(checkpoint):  # `find_method` has refused the drafters of other methods.
            raise InputError(
                f'{name} is an ordinary language model. Leave "method" out, or make it "draft_model".'
            )
        config = self.config_class.parse(name, checkpoint.config).fit_to(name, setup.target)
        if config.block_drafts and (asked := given.num_speculative_tokens or 0) > config.block_drafts:
            log.warning(
                f"{name} was trained to draft {config.block_drafts} tokens, so with "
                f"num_speculative_tokens={asked} the later ones will rarely be accepted."
            )
        make, names = partial(self.module_class, config), checkpoint.tensors_of_either_format()
        layout = FileLayout(
            checkpoint.config, drafter_tensors, {reading.speculators_name(x): x for x in names}
        )
        return build_spec(setup, checkpoint, config, layout, make, config.spare_tensors)

    def contents(self, checkpoint: Checkpoint, target: Target | None) -> Contents:
        name = checkpoint.name
        config, tensors = self.config_class.parse(name, checkpoint.config), drafter_tensors(checkpoint)
        needs = {
            "name": config.target_name,
            "hidden_size": config.tap_width,
            "vocab_size": config.body.vocab_size,
            "num_hidden_layers": config.num_target_layers,
        }
        fitted = config.fit_to(name, target) if target else config.with_taps(config.num_target_layers or 0)
        if not checkpoint.dummy:
            reading.reduced_vocabulary(name, config, tensors)
        extras = Extras(1, 0, own_embedding=EMBEDDING in tensors, own_head=HEAD in tensors)
        return Contents(
            f"a drafter for {config.method}",
            reading.publisher_of(checkpoint.config),
            self.module_class(fitted, reading.SHAPES_ONLY, extras),
            tensors,
            config.spare_tensors,
            {key: value for key, value in needs.items() if value},
            reading.speculators_name,
            partial(writing.in_layout, checkpoint, config),
        )

    def initial_drafter(self, setup: TrainingSetup) -> InitialDrafter:
        settings, target, name = setup.settings, setup.target, str(setup.settings.out.expanduser())
        vocab = target.config.vocab_size
        if not self.config_class.reduces_head and (settings.draft_vocab_size or vocab) < vocab:
            raise InputError(f"{settings.method} drafts from the whole vocabulary. Remove draft_vocab_size.")
        raw = self._new_config(setup)
        config = self.config_class.parse(name, raw).fit_to(name, target)
        if settings.format != "speculators":
            raw = writing.config_in(settings.format, config, target)
        drafter, inherited = self.module_class(config, setup.scope, setup.extras), {}
        if init := settings.init:
            if setup.init_class is None:
                raise InputError(f"{init} is not a drafter in a publisher's layout. Give another --init.")
            source = Checkpoint.open(init)
            taps = setup.init_class.parse(init, source.config).fit_to(init, target).taps
            if taps != drafter.taps:
                raise InputError(f"{init} reads the taps {taps}, not {drafter.taps}. Give the same --taps.")
            inherited = matching_tensors(drafter_tensors(source), drafter)

        def finish(weights: Arrays, ids: np.ndarray | None) -> Arrays:
            borrowed = {} if settings.slim else writing.borrowed_tensors(config, ids, setup.files, target)
            return weights | {name: info.read() for name, info in borrowed.items()}

        return InitialDrafter(drafter, raw, settings.format, init, inherited, finish)

    def _new_config(self, setup: TrainingSetup) -> dict[str, Any]:
        """The config.json, in speculators' layout, of a drafter that is yet to be trained."""
        settings, target = setup.settings, setup.target.config
        options = self.config_class.training_keys(settings.format, setup.unused_token)
        body: dict[str, Any] = {
            "num_hidden_layers": options.pop("num_hidden_layers"),
            "intermediate_size": target.intermediate_size,
            "num_attention_heads": target.num_attention_heads,
            "num_key_value_heads": target.kv_heads,
            "head_dim": target.head_size,
            # A window makes a block causal, so that a short draft is the start of a long one.
            "sliding_window": 2048,
            "rope_theta": 1e6,
        }
        for key, value in settings.drafter_config.items():
            if key not in body | options:
                raise InputError(f"Unknown key {key!r} in drafter_config. {suggest(key, body | options)}")
            (body if key in body else options)[key] = value
        options |= self.config_class.implied_keys(body | options, setup.num_drafts)

        layers, slides = body["num_hidden_layers"], body["sliding_window"] is not None
        kind = "sliding_attention" if slides else "full_attention"
        body |= {
            "model_type": "qwen3",
            "hidden_act": "silu",
            "hidden_size": target.hidden_size,
            "vocab_size": target.vocab_size,
            "max_position_embeddings": target.context_length,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": body["rope_theta"]},
            "use_sliding_window": slides,
            "layer_types": [kind] * layers if isinstance(layers, int) else [],
            "tie_word_embeddings": False,
        }
        num_layers, architectures = target.num_hidden_layers, setup.files.config.get("architectures") or []
        usual = [0, (num_layers + 2) // 4, num_layers * 3 // 5, max(num_layers - 2, 0)]
        taps = settings.taps or [tap for tap in setup.captured_taps if tap != FINAL] or usual
        reduces = self.config_class.reduces_head and settings.format != "zlab"
        head_rows = settings.draft_vocab_size or (32000 if reduces else target.vocab_size)
        return {
            **writing.speculators_keys(self.config_class, setup.num_drafts, settings.model, architectures),
            reading.FORMAT_KEY: reading.FORMAT_VERSION,
            "dtype": "bfloat16",
            "draft_vocab_size": min(head_rows, target.vocab_size),
            "num_target_layers": num_layers,
            self.config_class.taps_key: sorted(set(taps)),
            **options,
            "transformer_layer_config": body,
        }
