"""How models write tool calls, under vLLM's parser names. A new format is a file and a line here."""

from specjax.replies.formats import gemma4, hermes, kimi, minimax, tagged
from specjax.replies.formats.base import CallFormat

CALL_FORMATS: dict[str, CallFormat] = {  # A model is given the first whose signs it has.
    "gemma4": gemma4.FORMAT,
    "kimi_k2": kimi.FORMAT,
    "minimax_m3": minimax.FORMAT,
    "minimax_m2": tagged.MINIMAX_M2,
    "qwen3_xml": tagged.QWEN,
    "qwen3_coder": tagged.QWEN,
    "hermes": hermes.FORMAT,
}
