"""Starting the engines of a model whose drafter may learn. The `learn_dir` is checked before weights load."""

from __future__ import annotations

import errno
import logging
from contextlib import ExitStack

import jax

from specjax.checkpoint import tensor_shapes
from specjax.engine import Engine
from specjax.engine.startup.loading import ModelSpec
from specjax.errors import InputError
from specjax.learning.folder import LearnFolder
from specjax.learning.learner import Learner
from specjax.training.traffic import describe_target, fingerprint

log = logging.getLogger("specjax")


def start_engines(spec: ModelSpec) -> tuple[list[Engine], Learner | None]:
    """Load an engine for each replica. With a `learn_dir`, they capture, and have its current drafter."""
    settings = spec.config.speculative_config
    with ExitStack() as on_failure:
        if folder := LearnFolder(settings.learn_dir) if settings and settings.learn_dir else None:
            on_failure.callback(folder.release)
        device = _choose_device(spec, settings.learn_device) if settings and folder else None
        learns = folder is not None and _claim(spec, folder)
        engines = [Engine(loaded) for loaded in spec.load()]
        if folder is None or not learns:
            return engines, None
        learner = Learner(spec, engines, folder, device)
        on_failure.pop_all()
        return engines, learner


def _choose_device(spec: ModelSpec, index: int | None) -> int | None:
    """The driver's number of the GPU to train on, or None on a CPU."""
    devices, serving = jax.local_devices(), spec.config.tensor_parallel_size * spec.config.data_parallel_size
    if index is not None and not serving <= index < len(devices):
        raise InputError(
            f"learn_device={index} is no spare device: this machine has {len(devices)}, numbered from 0, and "
            f"the model runs on the first {serving}. Choose a later one, or remove the setting.",
            "learn_device",
        )
    return None if spec.layout.ops.on_host else devices[index or 0].local_hardware_id


def _claim(spec: ModelSpec, folder: LearnFolder) -> bool:
    """Take the folder for this target and drafter. Return False if its disk is too full to set it up."""
    assert spec.drafter_spec and spec.drafter_spec.versions
    versions = spec.drafter_spec.versions
    if spec.files.dummy:
        raise InputError('Random weights have nothing to learn. Remove learn_dir, or load_format="dummy".')
    name, tensors = versions.original.name, versions.layout.tensors_of(versions.original)
    if any(info.read_order() is not None for info in tensors.values()):
        raise InputError(
            f"{name} was quantised with desc_act, which cannot be repeated for new weights. Remove "
            "learn_dir, or give the drafter's unquantised release."
        )
    weights = fingerprint(tensors, tensor_shapes(spec.drafter_spec.drafter))
    drafter = {"drafter": name, "drafter_weights": weights, "taps": list(versions.taps)}
    try:
        folder.claim(describe_target(spec.files, spec.target) | drafter)
        folder.state()
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            log.warning(
                f"The disk of {folder.path} is full, so the original drafter serves, and nothing is learned. "
                "Free some space, and start again."
            )
            return False
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"Cannot use {folder.path} as learn_dir: {error.strerror}. Give a folder that this user owns.",
            "learn_dir",
        ) from error
    return True
