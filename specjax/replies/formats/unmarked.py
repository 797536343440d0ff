"""What the formats have in common whose calls have no markers around them, as Llama's and Mistral's do not.

Such a call stands at the start of the answer, after another call, or after an opening marker such as Llama's
`<|python_tag|>`. It is recognised by its first few words, and it ends where its brackets close.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from specjax.replies.formats.base import CallFormat, Setting
from specjax.replies.formats.cursor import Cursor, Steps
from specjax.replies.grammar import Grammar, Json

TAG = "<|python_tag|>"
QUOTES = ('"""', "'''", '"', "'")
SPACE = r"[ \n]{0,8}"  # The whitespace that a grammar allows in the first words of a call.

_PLAIN = re.compile(r"""[^][(){}"']*""")


@dataclass(frozen=True, kw_only=True)
class UnmarkedFormat(CallFormat):
    """A format in which a call may lack the `open` marker, and which has no `close` marker.

    Attributes:
        bracket: The beginning of an answer that consists of calls.
        recognise: Reads the first words of a text, and returns whether they begin a call of one of the tools.
        around: The texts before and after a list of calls.
    """

    bracket: str
    recognise: Callable[[Cursor, Collection[str]], Steps[bool]]
    around: tuple[str, str] = ("", "")

    def skip(self, cursor: Cursor) -> Steps[None]:
        """Read from the start of a call that has been recognised to its end."""
        yield from cursor.accept(self.around[0])
        yield from skip_brackets(cursor)


@dataclass(frozen=True, kw_only=True)
class LlamaFormat(UnmarkedFormat):
    """A format in which even the first call needs no marker.

    Attributes:
        recognised: A regex for the beginnings of the answers that `recognise` takes for calls.
        head: A regex for the first words of a call that is held to a schema. `rule` gives the remainder.
            In both regexes, NAME stands for a tool's name.
    """

    recognised: str
    head: str

    def calls(self, grammar: Grammar, schemas: Mapping[str, Json], parallel: bool, setting: Setting) -> str:
        """Return the grammar fragment for all of a reply's calls.

        Beside a constraint the calls need their marker, since nothing else tells them from the content.
        """
        bodies = {name: grammar.rule(self.rule(grammar, name, schema)) for name, schema in schemas.items()}

        def call(before: str) -> str:
            # A call's first words are one terminal, so that the lexer can still choose free text within them.
            heads = (grammar.regex(before + self.head.replace("NAME", re.escape(name))) for name in bodies)
            return " | ".join(f"{head} {body}" for head, body in zip(heads, bodies.values(), strict=True))

        more = f"({call(re.escape(self.between))})*" if parallel else ""
        first = call(SPACE + re.escape(self.around[0]))
        calls, tag = grammar.rule(f"({first}) {more} {grammar.text(self.around[1])}"), grammar.text(TAG)
        if setting != "after_text":
            return f"{tag} {calls}" if setting == "beside_constraint" else f"({tag})? {calls}"
        start = self.recognised.replace("NAME", f"({'|'.join(map(re.escape, schemas))})")
        return f"{grammar.free(TAG, unlike=start)} | ({grammar.until(TAG, unlike=start)})? {calls}"


def skip_brackets(cursor: Cursor, marker: str = "") -> Steps[None]:
    """Read through the next opening bracket and the bracket that closes it, ignoring those in strings.

    Reading stops early before a `marker`, which begins with a bracket, if it is outside the strings.
    """
    depth = 0
    while True:
        yield from cursor.span(_PLAIN)
        if (yield from cursor.take(marker)):
            cursor.seek(cursor.position - len(marker))
            return
        if quote := (yield from cursor.take(*QUOTES)):
            found = ""
            while found != quote:
                found = yield from cursor.until(("\\\\", "\\" + quote[0], quote))
                yield from cursor.take(found)
            continue
        depth += 1 if (yield from cursor.take(*"([{}])")) in "([{" else -1
        if depth <= 0:
            return
