"""Importing large libraries faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector. An import makes many objects and little garbage, so scans are wasted."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():  # This moves the new objects to the oldest generation, unscanned.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
