"""Reading Hugging Face checkpoints. Nothing in one is ever run: no Python files, no pickles."""

from specjax.checkpoint.source import Checkpoint
from specjax.checkpoint.tokenizer import Tokenizer
from specjax.checkpoint.weights import Precision, Stored, load_weights, weight_bytes

__all__ = ["Checkpoint", "Precision", "Stored", "Tokenizer", "load_weights", "weight_bytes"]
