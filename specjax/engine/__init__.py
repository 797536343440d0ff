"""The host side: loading, scheduling, pages, stop rules and text."""

from specjax.engine.engine import Engine
from specjax.engine.loading import Parts, load_parts, outline, resolve_target
from specjax.engine.prompts import encode_prompt
from specjax.engine.replicas import Replicas
from specjax.engine.request import Request, Sample
from specjax.engine.timing import Block, RoundTrace

__all__ = [
    "Block",
    "Engine",
    "Parts",
    "Replicas",
    "Request",
    "RoundTrace",
    "Sample",
    "encode_prompt",
    "load_parts",
    "outline",
    "resolve_target",
]
