"""A training run from start to end. Whatever can fail is checked before the answers are generated."""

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
from specjax.config import TrainingConfig
from specjax.drafters.formats import writing
from specjax.drafters.initial_weights import initial_drafter
from specjax.drafters.loading import EMBEDDING, HEAD, read_table
from specjax.drafters.losses import find_recipe
from specjax.engine import encode_prompt
from specjax.engine.startup.devices import start_backend
from specjax.errors import InputError
from specjax.layers.basic import Scope
from specjax.models import build_model
from specjax.outputs import SpeculationStats
from specjax.training import folders, start
from specjax.training.answers import Ids, make_answers
from specjax.training.batches import Rows
from specjax.training.card import describe, model_card
from specjax.training.trainer import Trainer

log = logging.getLogger("specjax")

Say = Callable[[str], None]
_USEFUL_LENGTH = 1.05
# A run may resume with other values of these.
_FREE = {"out", "work", "slim", "report_every", "max_num_seqs", "coordinator", "num_processes", "process_id"}


def train(
    settings: TrainingConfig, prompts: Sequence[tuple[str, Sequence[Any]]], command: list[str], say: Say
) -> dict[str, Any]:
    """`prompts` has each source's name and prompts. Returns the final figures."""
    recipe, out = find_recipe(settings), settings.out.expanduser()
    place = os.path.relpath(out.resolve(), settings.work_folder)  # So that both may move together.
    run_folder = settings.work_folder / "runs" / f"{out.resolve().name}-{zlib.crc32(os.fsencode(place)):08x}"
    if not folders.is_claimed(run_folder):
        writing.check_unused(out)
    settings = _filling_in(settings, run_folder)
    if settings.coordinator:
        jax.distributed.initialize(settings.coordinator, settings.num_processes, settings.process_id)
    ops, devices = start_backend(reference=True), jax.device_count()
    batch_size = settings.batch_size or -(-4 // devices) * devices
    if batch_size % devices:
        raise InputError(f"batch_size={batch_size} must be a multiple of the {devices} devices.")

    files = Checkpoint.open(settings.model, settings.revision)
    scope = Scope(ops, "bfloat16")
    target = build_model(files, scope)
    vocab = target.config.vocab_size
    max_len = settings.max_model_len or min(target.config.context_length, 2048)
    if max_len > target.config.context_length:
        raise InputError(
            f"max_model_len={max_len} exceeds the model's {target.config.context_length}. Lower it."
        )
    sources = _encode(settings, Tokenizer.load(files), prompts, max_len)
    used = {token for source in sources for ids in source for token in ids}
    unused = next((token for token in reversed(range(vocab)) if token not in used), vocab - 1)
    initial = initial_drafter(settings, files, target, scope, max_len, unused)
    drafter, config, earlier = initial.drafter, initial.drafter.config, initial.inherited
    writing.warn_if_vllm_cannot_run(str(out), config)

    corpus, held_out = make_answers(settings, sources, list(drafter.taps), max_len, say)
    ids, head_row = None, np.arange(vocab, dtype=np.int32)
    if config.head_rows < vocab:
        ids = np.sort(np.argsort(-corpus.token_counts(vocab), kind="stable")[: config.head_rows])
        head_row[:] = -1
        head_row[ids] = np.arange(len(ids))
    frozen = {
        EMBEDDING: read_table(files, target.tables.embedding),
        HEAD: read_table(files, target.tables.head, ids).astype(drafter.dtype),
    }
    first = start.fresh(drafter, frozen, corpus, settings.seed)
    first.params.update({name: x / first.scales[name] for name, x in earlier.items()})
    if initial.source:
        say(f"{len(earlier)} of {len(first.params)} tensors start from {initial.source}.")
    trainer = Trainer(
        settings, recipe, drafter, target.tables, first, frozen, 0.05 if initial.fine_tunes else 1
    )
    folders.claim(run_folder, settings.model_dump(mode="json", exclude=_FREE) | {"batch_size": batch_size})
    rows, tests = (Rows(answers, head_row, settings.seed) for answers in (corpus, held_out))
    loss, stats = _optimise(settings, trainer, rows, tests, batch_size, run_folder, say)

    if (length := stats.mean_accepted_length or 1) < _USEFUL_LENGTH:
        log.warning(
            "The drafter %s has an accepted length of %.2f on held-out answers, so it will not save time. "
            "Train it for more steps, on more prompts, or with another learning rate.",
            out,
            length,
        )
    weights = trainer.weights()
    if settings.process_id == 0:
        card = model_card(settings, command, corpus, held_out, stats, sum(x.size for x in weights.values()))
        tensors = {
            name: x.astype(ml_dtypes.bfloat16) if name in weights else x
            for name, x in initial.finish(weights, ids).items()
        }
        writing.write_drafter(out, initial.published, tensors | writing.vocabulary_maps(ids, vocab), card)
    return {
        "format_version": folders.FORMAT_VERSION,
        "out": str(out),
        "steps": settings.steps,
        "loss": loss,
        "mean_accepted_length": stats.mean_accepted_length,
        "per_position_acceptance_rate": stats.per_position_acceptance_rate,
    }


def _filling_in(settings: TrainingConfig, run_folder: Path) -> TrainingConfig:
    """vLLM runs only a fill-in DFlash. A run that was begun without that setting resumes without it."""
    default = {"sample_from_anchor": False}
    begun = folders.noted(run_folder).get("drafter_config", default)
    if settings.method != "dflash" or "sample_from_anchor" not in begun:
        return settings
    return settings.model_copy(update={"drafter_config": default | settings.drafter_config})


def _encode(
    settings: TrainingConfig,
    tokenizer: Tokenizer | None,
    prompts: Sequence[tuple[str, Sequence[Any]]],
    max_len: int,
) -> list[list[Ids]]:
    sources = []
    for name, source in prompts:
        encoded = []
        for number, prompt in enumerate(source, 1):
            try:
                encoded.append(
                    tuple(
                        encode_prompt(
                            tokenizer, prompt, settings.chat_template_kwargs, as_chat=not settings.raw
                        ).token_ids
                    )
                )
            except InputError as error:
                raise InputError(f"Prompt {number} of {name}: {error}") from None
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
    """Run the steps that are left. Returns the last one's loss, and the held-out acceptance."""
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder / "steps", options=options) as manager:
        done, loss, stats = manager.latest_step() or 0, 0.0, None
        if done:
            saved = manager.restore(
                done,
                args=ocp.args.Composite(
                    state=ocp.args.StandardRestore(trainer.progress), figures=ocp.args.JsonRestore()
                ),
            )
            trainer.progress, loss = saved["state"], saved["figures"]["loss"]
            say(f"Resuming after step {done}.")
        began, losses = time.monotonic(), []
        for step in range(done + 1, settings.steps + 1):
            losses.append(trainer.step(rows, range((step - 1) * batch_size, step * batch_size)))
            reports = step % settings.report_every == 0 or step == settings.steps
            # Waiting only for the step before lets the next batch load while this one runs.
            if not np.isfinite(np.asarray(losses[-1] if reports else losses[-2:][0])):
                raise InputError(
                    f"The loss is not finite at step {step}. Start anew with a lower learning_rate."
                )
            if not reports:
                continue
            loss, stats = float(losses[-1]), trainer.acceptance(tests)
            manager.save(
                step,
                args=ocp.args.Composite(
                    state=ocp.args.StandardSave(trainer.progress), figures=ocp.args.JsonSave({"loss": loss})
                ),
                force=True,
            )
            mean, seconds = np.mean(jax.device_get(losses)), time.monotonic() - began
            say(
                f"Step {step}/{settings.steps}, {seconds:.0f} s: loss {mean:.4f}; held out, {describe(stats)}"
            )
            losses.clear()
    return loss, stats or trainer.acceptance(tests)
