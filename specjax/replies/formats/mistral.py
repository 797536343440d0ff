"""Mistral's tool calls, in the forms of all its tokenizers.

Before version 11, one `[TOOL_CALLS]` is followed by a JSON list: `[{"name": "f", "arguments": {}}]`. Later
each call is `[TOOL_CALLS]f[ARGS]{}`, and in version 11 it has `[CALL_ID]` and an id after the name. Every
form is read, and the grammar leaves the choice between them to the model.

A call gets a new id of nine characters, as Mistral's templates require. The id that the model writes is not
used, since it may repeat one of an earlier turn.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Collection, Mapping

from specjax.checkpoint.mistral_messages import ID, short_id
from specjax.replies.formats import hermes
from specjax.replies.formats.base import NAME, Call, PartialCall, Setting, read_json
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.formats.unmarked import UnmarkedFormat, skip_brackets
from specjax.replies.formats.values import JSON
from specjax.replies.grammar import Grammar, Json

_OPEN, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_HEAD = re.compile(r"\s*([\w.:-]+)\s*(?:\[CALL_ID\]\s*[\w.:-]*\s*)?(?:\[ARGS\])?")


def _name(cursor: Cursor) -> Steps[str]:
    """Read up to a call's JSON object. Return the name before it, or "" if the call is an item of a list."""
    if not (name := (yield from cursor.word(NAME))):
        yield from cursor.take("[")
        return ""
    if (yield from cursor.accept(_CALL_ID)):
        yield from cursor.word(NAME)
    yield from cursor.accept(_ARGS)
    return name


def _recognise(cursor: Cursor, names: Collection[str]) -> Steps[bool]:
    # Only the later items of a list have no marker before them.
    name = (yield from _name(cursor)) if cursor.position else ""
    yield from cursor.expect("{")
    return bool(name) or (yield from hermes.quoted_name(cursor)) in ("name", "arguments", "id", "type")


def _read(body: str, schemas: Mapping[str, Json]) -> Call:
    if head := _HEAD.match(body):
        call = Call(head[1], read_json(body[head.end() :], braces=True))
    else:
        call = hermes.read(body.lstrip().removeprefix("["), schemas)
    return call._replace(id=_new_id())


def _stream(cursor: Cursor, call: PartialCall) -> Steps[None]:
    call.id = _new_id()
    if name := (yield from _name(cursor)):
        call.set_name(name)
        yield from cursor.expect("{")
        yield from JSON.stream(cursor, call)
    else:
        yield from hermes.stream(cursor, call)


def _new_id() -> str:
    return short_id(uuid.uuid4().hex)


def _rule(grammar: Grammar, name: str, schema: Json) -> str:
    return grammar.json(schema)


class _MistralFormat(UnmarkedFormat):
    def skip(self, cursor: Cursor) -> Steps[None]:
        yield from _name(cursor)
        yield from skip_brackets(cursor, _OPEN)

    def calls(self, grammar: Grammar, schemas: Mapping[str, Json], parallel: bool, setting: Setting) -> str:
        """Return the grammar fragment for all of a reply's calls."""
        text, id = grammar.text, grammar.regex(ID)
        separator = grammar.rule(f"({text(_CALL_ID)} {id})? {text(_ARGS)}")
        id_member = text(', "id": "') + f" {id} " + text('"')
        named, listed = [], []
        for name, schema in schemas.items():
            arguments = self.rule(grammar, name, schema)
            named.append(f"{text(name)} {separator} {arguments}")
            listed.append(text(f'{{"name": "{name}", "arguments": ') + f" {arguments}")
        calls = grammar.rule(" | ".join(named))
        items = grammar.rule(f'({" | ".join(listed)}) ({id_member})? "}}"')
        if parallel:
            calls, items = f"{calls} ({text(_OPEN)} {calls})*", f'{items} (", " {items})*'
        # A SentencePiece tokenizer has a space before the list.
        rest = f'({calls} | " "? "[" {items} "]")'
        if setting == "after_text":
            return f"{grammar.free(_OPEN)} | {grammar.until(_OPEN)} {rest}"
        return f"{text(_OPEN)} {rest}"


FORMAT = _MistralFormat(
    _OPEN,
    "",
    _read,
    _stream,
    _rule,
    hints=(_OPEN,),
    markers=(_OPEN, _CALL_ID, _ARGS),
    opening=_OPEN,
    punctuation=(",", "]", "}"),
    bracket=_OPEN,
    recognise=_recognise,
)
