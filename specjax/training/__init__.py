"""Training a drafter on the target's own answers. Nothing here names a method: see `drafters/losses.py`."""

from specjax.training.run import train

__all__ = ["train"]
