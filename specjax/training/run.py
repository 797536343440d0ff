"""A training run from start to end. The settings and the drafter are checked before answers are generated."""

from __future__ import annotations

import logging
import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp

from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.checkpoint.chat_template import read_template
from specjax.config import TrainingConfig
from specjax.drafters import METHODS, detect_method
from specjax.drafters.formats import writing
from specjax.drafters.formats.reading import EMBEDDING, HEAD, read_table
from specjax.drafters.initial_weights import initial_weights
from specjax.drafters.losses import cross_entropy, hard_cross_entropy
from specjax.drafters.method import Recipe, TrainingSetup
from specjax.drafters.tapped import Extras
from specjax.engine import encode_prompt
from specjax.engine.startup.devices import start_backend
from specjax.errors import InputError, suggest
from specjax.layers.basic import Scope
from specjax.models import build_model
from specjax.outputs import SpeculationStats
from specjax.training import folders, traffic
from specjax.training.answers import Corpus, Ids, make_answers
from specjax.training.batches import Rows, rows_in_head
from specjax.training.card import describe, model_card
from specjax.training.trainer import Trainer, make_optimizer

log = logging.getLogger("specjax")

Say = Callable[[str], None]
Sources = Sequence[tuple[str, Sequence[Any]]]  # The name and the prompts of each prompt file.
_USEFUL_LENGTH = 1.05  # A drafter with a lower accepted length gets a warning.
# A run may resume with other values of these settings.
_FREE = {"out", "work", "slim", "report_every", "max_num_seqs", "coordinator", "num_processes", "process_id"}


def train(settings: TrainingConfig, prompts: Sources, command: list[str], say: Say) -> dict[str, Any]:
    """Train a drafter, write it to `settings.out` and return the final figures.

    `command` is the command line, for the model card, and `say` receives each line of progress.
    """
    recipe, out = _find_recipe(settings), settings.out.expanduser()
    template = settings.chat_template and read_template(settings.chat_template)
    template_digest = template and folders.digest(template)  # A run resumes by the text, not by its path.
    place = os.path.relpath(out.resolve(), settings.work_folder)  # The two folders may move together.
    run_folder = settings.work_folder / "runs" / f"{out.resolve().name}-{zlib.crc32(os.fsencode(place)):08x}"
    if not folders.is_claimed(run_folder):
        writing.check_unused(out)
    settings = _with_recorded_defaults(settings, recipe, run_folder)
    if settings.coordinator:
        jax.distributed.initialize(settings.coordinator, settings.num_processes, settings.process_id)
    ops, devices = start_backend(reference=True), jax.device_count()
    batch_size = settings.batch_size or -(-4 // devices) * devices
    if batch_size % devices:
        raise InputError(f"batch_size={batch_size} must be a multiple of the {devices} devices.")

    files = Checkpoint.open(settings.model, settings.revision)
    scope = Scope(ops, "bfloat16")
    target = build_model(files, scope)
    vocab, context_length = target.config.vocab_size, target.config.context_length
    max_len = settings.max_model_len or min(context_length, 2048)
    if max_len > context_length:
        raise InputError(f"max_model_len={max_len} exceeds the model's {context_length}. Lower it.")
    sources = _encode(settings, files, prompts, template, max_len)
    used = {token for source in sources for ids in source for token in ids}
    captured = traffic.check_target(settings.traffic, files, target) if settings.traffic else ()
    shards, held_shards = traffic.copy_answers(settings, run_folder / "traffic", say)
    used.update(Corpus(shards).column("tokens").tolist() if shards else ())
    unused = next((token for token in reversed(range(vocab)) if token not in used), vocab - 1)
    extras = Extras(max_len, target.config.num_hidden_layers, own_embedding=True, own_head=True)
    init_method = detect_method(Checkpoint.open(settings.init)) if settings.init else None
    init_class = init_method.config_class if init_method else None
    setup = TrainingSetup(
        settings, recipe.num_drafts, files, target, scope, extras, unused, init_class, captured
    )
    initial = recipe.initial_drafter(setup)
    drafter, config, inherited = initial.drafter, initial.drafter.config, initial.inherited
    config.warn_if_vllm_cannot_run(str(out))

    if settings.traffic and captured != drafter.taps:
        raise InputError(
            f"{settings.traffic} has the taps {list(captured)}, but this drafter reads {list(drafter.taps)} "
            "(-1 is the final state). Leave --taps out, and train the kind of drafter that was served."
        )
    if sources:
        made = make_answers(settings, sources, list(drafter.taps), max_len, template_digest, say)
        shards, held_shards = shards + made[0], held_shards + made[1]
    corpus, held_out, ids = Corpus(shards), Corpus(held_shards), None
    if config.head_rows < vocab:
        ids = np.sort(np.argsort(-corpus.token_counts(vocab), kind="stable")[: config.head_rows])
    frozen = {
        EMBEDDING: read_table(files, target.tables.embedding),
        HEAD: read_table(files, target.tables.head, ids).astype(drafter.dtype),
    }
    # A text's first state is left out: it is an attention sink, thousands of times the size of the rest.
    states = np.concatenate([corpus[index].features[1:-1] for index in range(min(len(corpus), 32))])
    first = initial_weights(drafter, frozen, states, settings.seed)
    first.params.update({name: x / first.scales[name] for name, x in inherited.items()})
    if initial.source:
        say(f"{len(inherited)} of {len(first.params)} tensors start from {initial.source}.")
    optimizer = make_optimizer(settings, rate_factor=0.05 if initial.fine_tunes else 1)
    trainer = Trainer(optimizer, recipe, drafter, target.tables, first, frozen, jax.devices())
    resolved = {"batch_size": batch_size, "chat_template": template_digest}
    resolved["traffic"] = folders.digest([path.name for path in shards]) if settings.traffic else None
    folders.claim(run_folder, settings.model_dump(mode="json", exclude=_FREE) | resolved)
    rows, tests = (Rows(answers, rows_in_head(ids, vocab), settings.seed) for answers in (corpus, held_out))
    loss, stats = _optimise(settings, trainer, rows, tests, batch_size, run_folder, say)

    if (length := stats.mean_accepted_length or 1) < _USEFUL_LENGTH:
        log.warning(
            f"The drafter {out} has an accepted length of {length:.2f} on held-out answers, so it will not "
            "save time. Train it for more steps, on more prompts, or with another learning rate."
        )
    weights = trainer.weights()
    if settings.process_id == 0:
        parameters = sum(x.size for x in weights.values())
        card = model_card(settings, initial.layout, command, corpus, held_out, stats, parameters)
        tensors = initial.finish(weights, ids) | writing.vocabulary_maps(ids, vocab)
        tensors |= {name: tensors[name].astype(ml_dtypes.bfloat16) for name in weights}
        writing.write_drafter(out, initial.config_json, tensors, card)
        say(
            f"{settings.work_folder} holds the prompts and their answers. Do not publish it with the drafter."
        )
    return {
        "format_version": folders.FORMAT_VERSION,
        "out": str(out),
        "steps": settings.steps,
        "loss": loss,
        "mean_accepted_length": stats.mean_accepted_length,
        "per_position_acceptance_rate": stats.per_position_acceptance_rate,
    }


def _find_recipe(settings: TrainingConfig) -> Recipe:
    """The method's recipe, with the N and the loss that the settings ask for."""
    recipes = {method.variant: method.recipe for method in METHODS if method.recipe}
    if (recipe := recipes.get(settings.method)) is None:
        raise InputError(f"Cannot train the method {settings.method!r}. {suggest(settings.method, recipes)}")
    if settings.hard_labels and recipe.loss is not cross_entropy:
        raise InputError(f"The loss of {settings.method} has hard labels already. Remove hard_labels.")
    loss = hard_cross_entropy if settings.hard_labels else recipe.loss
    return recipe._replace(loss=loss, num_drafts=settings.spec_tokens or recipe.num_drafts)


def _with_recorded_defaults(settings: TrainingConfig, recipe: Recipe, run_folder: Path) -> TrainingConfig:
    """Add the recipe's defaults to `drafter_config`, except those that a resumed run was begun without."""
    begun = folders.noted(run_folder).get("drafter_config")
    defaults = {key: value for key, value in recipe.recorded_defaults if begun is None or key in begun}
    return settings.model_copy(update={"drafter_config": defaults | settings.drafter_config})


def _encode(
    settings: TrainingConfig, files: Checkpoint, prompts: Sources, template: str | None, max_len: int
) -> list[list[Ids]]:
    """Tokenise the prompts of each source, and skip those that leave no room for an answer."""
    tokenizer, options, sources = Tokenizer.load(files), settings.chat_template_kwargs, []
    for name, source in prompts:
        encoded = []
        for number, prompt in enumerate(source, 1):
            try:
                _, token_ids = encode_prompt(
                    tokenizer, prompt, options, as_chat=not settings.raw, template=template
                )
            except InputError as error:
                raise InputError(f"Prompt {number} of {name}: {error}") from None
            encoded.append(tuple(token_ids))
        sources.append([ids for ids in encoded if len(ids) + 2 <= max_len])
        if skipped := len(encoded) - len(sources[-1]):
            log.warning("Skipping %d prompts of %s that fill max_model_len=%d.", skipped, name, max_len)
    return sources


def _optimise(
    settings: TrainingConfig,
    trainer: Trainer,
    rows: Rows,
    tests: Rows,
    batch_size: int,
    folder: Path,
    say: Say,
) -> tuple[float, SpeculationStats]:
    """Run the steps that are left, and return the last step's loss and the held-out acceptance."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder / "steps", options=options) as manager:
        done, loss, stats = manager.latest_step() or 0, 0.0, None
        if done:
            state, figures = ocp.args.StandardRestore(trainer.progress), ocp.args.JsonRestore()
            saved = manager.restore(done, args=ocp.args.Composite(state=state, figures=figures))
            trainer.progress, loss = saved["state"], saved["figures"]["loss"]
            say(f"Resuming after step {done}.")
        began, losses = time.monotonic(), []
        for step in range(done + 1, settings.steps + 1):
            numbers = range((step - 1) * batch_size, step * batch_size)
            losses.append(trainer.step(rows, numbers, settings.anchors))
            reports = step % settings.report_every == 0 or step == settings.steps
            # Waiting only for the step before lets the next batch load while this one runs.
            if not np.isfinite(np.asarray(losses[-1] if reports else losses[-2:][0])):
                raise InputError(
                    f"The loss is not finite at step {step}. Start anew with a lower learning_rate."
                )
            if not reports:
                continue
            loss, stats = float(losses[-1]), trainer.acceptance(tests)
            state, figures = ocp.args.StandardSave(trainer.progress), ocp.args.JsonSave({"loss": loss})
            manager.save(step, args=ocp.args.Composite(state=state, figures=figures), force=True)
            mean, seconds = np.mean(jax.device_get(losses)), time.monotonic() - began
            progress = f"Step {step}/{settings.steps}, {seconds:.0f} s"
            say(f"{progress}: loss {mean:.4f}; held out, {describe(stats)}")
            losses.clear()
    return loss, stats or trainer.acceptance(tests)
