"""Reading checkpoints: a model's config, tokenizer and weights, from a folder or the Hugging Face Hub.

Nothing in a checkpoint is ever run, neither its Python files nor the functions that its pickles name.
"""

from specjax.checkpoint.dummy import dummy_tensors
from specjax.checkpoint.files import writing
from specjax.checkpoint.placeholders import (
    Cut,
    Precision,
    Role,
    Stored,
    count_parameters,
    tensor_shapes,
    weight_bytes,
)
from specjax.checkpoint.source import Checkpoint
from specjax.checkpoint.tensors import TensorInfo, Tensors
from specjax.checkpoint.tokenizer import Tokenizer
from specjax.checkpoint.weights import abstract_weights, check_tensors, load_weights, with_arrays

__all__ = [
    "Checkpoint",
    "Cut",
    "Precision",
    "Role",
    "Stored",
    "TensorInfo",
    "Tensors",
    "Tokenizer",
    "abstract_weights",
    "check_tensors",
    "count_parameters",
    "dummy_tensors",
    "load_weights",
    "tensor_shapes",
    "weight_bytes",
    "with_arrays",
    "writing",
]
