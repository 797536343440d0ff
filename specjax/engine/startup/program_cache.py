"""Keeping an engine's compiled programs, so that a later start neither traces nor lowers them.

JAX's own cache finds a program by its lowered text, and so saves only the compiling. This one finds it by all
that the tracing reads: the layout, the modules and their weights' shapes, the devices, the settings of JAX
and XLA, and the source. Like JAX's cache, it holds code that specjax runs, so only its user may write to it.
"""

from __future__ import annotations

import logging
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src.lib import xla_client
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from specjax.checkpoint.cache_entries import key_of, mark_used, trim
from specjax.checkpoint.files import writing
from specjax.decoding.state import Layout
from specjax.engine.startup.compile_cache import compile_afresh
from specjax_kernels import spec_of

log = logging.getLogger("specjax")

_MOST_BYTES = 2 << 30


def program_folder() -> Path | None:
    """Return the folder of the entries, which lies in JAX's cache. It is None if that is off or remote."""
    parent = jax.config.values["jax_compilation_cache_dir"]
    is_usable = parent and "://" not in parent and jax.config.values["jax_enable_compilation_cache"]
    return Path(parent, "programs") if is_usable else None


class ProgramCache:
    """The entries of one engine. A program that cannot be loaded or saved is simply compiled."""

    def __init__(self, layout: Layout, structure: Any, weights: Sequence[Any]) -> None:
        self._ops, self._devices, self._folder = layout.ops, layout.placement.devices, program_folder()
        self._key: str | None = None
        if self._folder and all(isinstance(array, jax.Array) for array in weights):
            shapes = [(array.shape, array.dtype.name, tuple(spec_of(array))) for array in weights]
            self._key = key_of(layout, structure, shapes, self._describe_devices())

    def load(self, name: object) -> jax.stages.Compiled | None:
        """Return the program called `name`, or None if it has no entry that loads."""
        if (entry := self._entry(name)) is None or not os.access(entry, os.R_OK):
            return None
        try:
            payload, inputs, outputs = pickle.loads(zlib.decompress(entry.read_bytes()))
            program = deserialize_and_load(payload, inputs, outputs, execution_devices=self._devices)
        except Exception as error:
            log.info("%s does not load, so its program is compiled again: %r", entry, error)
            return None
        mark_used(entry)
        return program

    def lower(self, name: object, function: Any, *arguments: Any) -> Callable[[], jax.stages.Compiled]:
        """Lower a jitted function. Return the step that compiles and saves it, which any thread may run."""
        entry, lowered = self._entry(name), function.lower(*arguments)
        # The entry changes if another replica has dropped a kernel during the tracing.
        if entry is None or entry != self._entry(name) or not _is_writable(entry.parent):
            return lowered.compile

        def compile_and_save() -> jax.stages.Compiled:
            program = compile_afresh(lowered)
            try:
                with writing(entry, private=True) as partial:
                    partial.write_bytes(zlib.compress(pickle.dumps(serialize(program)), 1))
            except Exception as error:
                log.info("A compiled program was not saved: %r", error)
            trim(entry.parent, _MOST_BYTES)
            return program

        return compile_and_save

    def _entry(self, name: object) -> Path | None:
        if self._folder is None or self._key is None:
            return None
        # These may change while the engine lives.
        settings = repr(sorted(jax.config.values.items())), os.environ.get("XLA_FLAGS")
        key = key_of(self._key, name, settings, self._ops.compiler_options, self._ops.dropped)
        return self._folder / key if key else None

    def _describe_devices(self) -> tuple[str, int | None]:
        """Return the runtime's version, and a digest of the devices that covers a CPU's instruction sets."""
        topology = None
        with suppress(jax.errors.JaxRuntimeError):  # As in JAX's cache, a plugin need not provide it.
            topology = xla_client.get_topology_for_devices(self._devices).fingerprint()
        return self._devices[0].client.platform_version, topology


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)
