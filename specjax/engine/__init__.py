"""The host side: loading, scheduling, pages, stop rules and text."""

from specjax.engine.engine import Engine
from specjax.engine.loading import Parts, load_parts, resolve_target
from specjax.engine.prompts import encode_prompt
from specjax.engine.request import Request
from specjax.engine.worker import Worker

__all__ = ["Engine", "Parts", "Request", "Worker", "encode_prompt", "load_parts", "resolve_target"]
