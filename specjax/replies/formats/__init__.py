"""The formats in which models write tool calls, under the names of vLLM's tool call parsers.

To add a format, write a file that defines a `CallFormat`, and add a line here.
"""

from specjax.replies.formats import (
    deepseek,
    dsml,
    gemma4,
    glm,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    pythonic,
    tagged,
)
from specjax.replies.formats.base import CallFormat

# A model gets the first format whose hints are all in its chat template.
CALL_FORMATS: dict[str, CallFormat] = {
    "gemma4": gemma4.FORMAT,
    "kimi_k2": kimi.FORMAT,
    "minimax_m3": minimax.FORMAT,
    "minimax_m2": tagged.MINIMAX_M2,
    "glm47": glm.GLM47,
    "glm45": glm.GLM45,
    "mistral": mistral.FORMAT,
    "deepseek_v32": dsml.FORMAT,
    "qwen3_xml": tagged.QWEN,
    "qwen3_coder": tagged.QWEN,
    "hermes": hermes.FORMAT,
    "deepseek_v3": deepseek.V3,
    "deepseek_v31": deepseek.V31,
    "llama3_json": llama.FORMAT,
    "llama4_json": llama.FORMAT,
    "pythonic": pythonic.FORMAT,
}
