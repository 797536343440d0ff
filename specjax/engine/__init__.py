"""The host side: loading, scheduling, pages, stop rules and text."""

from specjax.engine.engine import Engine
from specjax.engine.requests.prompts import encode_prompt
from specjax.engine.requests.request import Request, Sample
from specjax.engine.startup.loading import LoadedModel, load_model, model_spec, resolve_target
from specjax.engine.threads.replicas import Replicas
from specjax.engine.timing import Block, RoundTrace

__all__ = [
    "Block",
    "Engine",
    "LoadedModel",
    "Replicas",
    "Request",
    "RoundTrace",
    "Sample",
    "encode_prompt",
    "load_model",
    "model_spec",
    "resolve_target",
]
