"""The grammar of a whole Harmony reply."""

from __future__ import annotations

from collections.abc import Mapping

from llguidance import LLMatcher

from specjax.checkpoint import Tokenizer
from specjax.checkpoint.harmony import ASSISTANT, CHANNEL, CONSTRAIN, END, MARKERS, MESSAGE
from specjax.config import StructuredOutputsParams
from specjax.replies.compiler import Compiler
from specjax.replies.grammar import Grammar, Json, literal
from specjax.replies.harmony.headers import NAMESPACE
from specjax.replies.harmony.parser import HarmonyConfig
from specjax.replies.tools import Tools

# The model writes arguments without spaces, and its template shows them with spaces.
_SPACING = {"whitespace_flexible": False, "key_separator": ": ?", "item_separator": ", ?"}


def reply_matcher(
    compiler: Compiler,
    tokenizer: Tokenizer,
    config: HarmonyConfig,
    constraint: StructuredOutputsParams | None,
    tools: Tools | None,
) -> LLMatcher:
    """Return the matcher for a reply whose first message begins with the prompt's `config.opening`.

    The grammar starts with the END of the message before, and the matcher is moved past that and the opening.
    If the grammar has no such message, as when a call is required after an answer has begun, the matcher
    stays at the start, so that the model has to end its message and begin another.
    """
    grammar = Grammar({marker: tokenizer.controls[marker] for marker in MARKERS})
    source = grammar.dump(_reply(grammar, constraint, tools, config.has_reasoning))
    matcher, tokens = compiler.matcher(source), tokenizer.encode(END + config.opening.header, False)
    return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else compiler.matcher(source)


def _reply(
    grammar: Grammar, constraint: StructuredOutputsParams | None, tools: Tools | None, has_reasoning: bool
) -> str:
    """Return the fragment for thinking and then calls or an answer. CALL and RETURN are ends of text."""
    text, free, another = grammar.text, grammar.free(*MARKERS), grammar.text(END + ASSISTANT)
    # This is the end of a header, which may say that the body is JSON.
    body = grammar.rule(f'(" " "json" | " "? {text(CONSTRAIN)} "json")? {text(MESSAGE)}')
    endings = []
    if not (tools and tools.forced):
        answer = grammar.constraint(constraint) if constraint else f"{free} {text(END)}?"
        endings.append(f"{text(CHANNEL + 'final')} {body} {answer}")
    if tools:
        call = _call(grammar, tools.closed_schemas(), body)
        endings.append(f"{call} ({another} {call})*" if tools.parallel else call)
    # A model that is denied the message it wants would write it on another channel, or think for ever. So it
    # gets commentary, and more than one message of analysis, only if it is free both to answer and to call.
    is_free = tools and not tools.forced and not constraint
    channel, count = ('("analysis" | "commentary")', "*") if is_free else ('"analysis"', "?")
    before = f"({text(CHANNEL)} {channel} {text(MESSAGE)} {free} {another}){count}"
    if constraint and not has_reasoning:
        before = ""  # The analysis would be content, and would not meet the constraint.
    return f"{another} {before} ({' | '.join(endings)})"


def _call(grammar: Grammar, schemas: Mapping[str, Json], body: str) -> str:
    """Return the rule for a call, whose recipient may come before or after its channel."""
    channel = grammar.rule(f'{grammar.text(CHANNEL)} ("commentary" | "analysis")')
    rests = {literal(name): f"{body} {grammar.json(schema, _SPACING)}" for name, schema in schemas.items()}
    to = literal(f" to={NAMESPACE}")
    before = " | ".join(f"{name} {channel} {rest}" for name, rest in rests.items())
    after = " | ".join(f"{name} {rest}" for name, rest in rests.items())
    return grammar.rule(f"{to} ({before}) | {channel} {to} ({after})")
