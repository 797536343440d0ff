"""Tool calls as a Python list, which Llama 3.2 writes: `[f(a=1, b="text"), g()]`.

The values are parsed as literals. Nothing is ever evaluated.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping
from typing import Any

from specjax.replies.formats.base import NAME, Call, PartialCall, dump
from specjax.replies.formats.cursor import Cursor, Sink, Steps
from specjax.replies.formats.shapes import shape_of
from specjax.replies.formats.unmarked import QUOTES, TAG, LlamaFormat
from specjax.replies.formats.values import Syntax
from specjax.replies.grammar import Grammar, Json

_CALL = re.compile(r"\s*+\[?\s*+([\w.:-]+)\((.*)\)\s*", re.DOTALL)
# A string, which may be raw or unfinished, or else a word, which may be a keyword.
_TOKEN = re.compile(
    rf"(?P<raw>[rR]?)(?P<quote>{'|'.join(QUOTES)})(?:[^\\]|\\.?)*?(?:(?P=quote)|\Z)"
    r"|(?P<word>[\w.-]+)(?P<equals>\s*=)?",
    re.DOTALL,
)
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
# An escape that Python knows, or else a character that it does not take as itself within a string.
_SPECIAL = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|[\\\n\r\0]""")
_WHOLE_ESCAPE = r"\\(?:[^xuU0-7]|[0-7]{3}|[0-7]{1,2}(?=[^0-7])|x..|u.{4}|U.{8})"
# Within triple quotes, one or two quotes are text if no third follows.
_UNITS = {
    quote: re.compile(
        rf"(?:[^\\{quote[0]}]+|{_WHOLE_ESCAPE}"
        + f"|{quote[0]}{{1,2}}(?=[^{quote[0]}])" * (len(quote) > 1)
        + ")*",
        re.DOTALL,
    )
    for quote in QUOTES
}


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    if not (found := _CALL.fullmatch(body)):
        raise ValueError
    # The arguments are rewritten as a dict, because a parameter's name may be one such as `from` or `a-b`.
    return Call(found[1], _literal(f"{{{_TOKEN.sub(_as_literal, found[2])}}}"))


def _as_literal(token: re.Match[str]) -> str:
    if token["word"]:
        return f'"{token["word"]}":' if token["equals"] else _CONSTANTS.get(token["word"], token[0])
    return token[0] if token["raw"] else _escaped(token[0])


def _escaped(text: str) -> str:
    """Escape raw line breaks, which Python refuses, and stray backslashes, which it warns of."""
    return _SPECIAL.sub(lambda found: found[1] or repr(found[0])[1:-1], text)


def _literal(text: str) -> Any:
    try:
        value = ast.literal_eval(text)
        dump(value)  # Some literals, such as bytes, have no form in JSON.
    except (SyntaxError, TypeError, MemoryError, OverflowError) as error:
        raise ValueError from error
    return value


def _string(cursor: Cursor, quote: str, sink: Sink) -> Steps[None]:
    def decode(run: str) -> None:
        # The space keeps a quote at the end of the run apart from the closing one.
        sink(_literal(f"{quote}{_escaped(run)} {quote}")[:-1] if "\\" in run else run)

    return cursor.quoted(_UNITS[quote], quote, decode)


_PYTHON = Syntax(QUOTES, _string)


def _name(cursor: Cursor) -> Steps[str]:
    yield from cursor.accept("[")
    name = yield from cursor.word(NAME)
    return name if (yield from cursor.take("(")) else ""


def _recognise(cursor: Cursor, names: Collection[str]) -> Steps[bool]:
    return (yield from _name(cursor)) in names


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    call.set_name((yield from _name(cursor)))
    yield from _PYTHON.stream(cursor, call, ")")


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    members = []
    for key, shape, required in shape_of(schema).members():
        options = " | ".join([shape.json_rule(grammar), *map(grammar.text, shape.python_words())])
        members.append((f"{grammar.text(f'{key}=')} ({options})", required))
    return f'{grammar.separated(members, ", ")} ")"'


FORMAT = LlamaFormat(
    TAG,
    "",
    _read,
    _stream,
    _rule,
    hints=("[func_name1(params_name1=",),
    markers=(TAG,),
    opening=TAG,
    between=", ",
    punctuation=(",", "]"),
    bracket="[",
    recognise=_recognise,
    recognised=r"\s*\[\s*NAME\(",
    head=r"NAME\(",
    around=("[", "]"),
)
