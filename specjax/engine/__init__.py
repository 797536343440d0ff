"""The host's side of generation: the loop, the scheduler, the pages and the compiled programs.

Start reading at `engine.py`. The folders hold what is around the loop: `startup` loads a model, `requests`
does the work for each request, `draft_length` decides N, and `threads` runs replicas side by side.
"""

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
