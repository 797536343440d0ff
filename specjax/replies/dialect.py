"""One model's formats, and what they make of a request: its grammar, and how its replies are read."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from specjax.checkpoint import Tokenizer
from specjax.config import EngineConfig, SamplingParams, StructuredOutputsParams
from specjax.errors import InputError
from specjax.replies.compiler import Compiler
from specjax.replies.formats import CALL_FORMATS, CallFormat
from specjax.replies.formats.shapes import Inexact
from specjax.replies.grammar import MAX_SIZE, Grammar
from specjax.replies.reader import Reading
from specjax.replies.schemas import close_objects
from specjax.replies.thinking import EFFORTS, SWITCHES, THINKING, Start, Thinking
from specjax.replies.tools import Tools

Format = TypeVar("Format", Thinking, CallFormat)


class Dialect:
    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self.compiler = tokenizer, Compiler(tokenizer, vocab_size, eos_ids)
        self.reasoning_parser = _choose(THINKING, config.reasoning_parser, tokenizer.chat_template)
        self.tool_call_parser = _choose(CALL_FORMATS, config.tool_call_parser, tokenizer.chat_template)

    def plan(
        self, prompt: Sequence[int], params: SamplingParams, tools: Tools | None, may_think: bool = True
    ) -> tuple[LLMatcher | None, Reading | None]:
        thinking = THINKING.get(self.reasoning_parser) if may_think else None
        start = thinking.start(self._tokenizer, prompt) if thinking else "closed"
        thinking = None if start == "closed" else thinking
        tools = None if tools and tools.choice == "none" else tools
        format = CALL_FORMATS.get(self.tool_call_parser) if tools else None
        if tools and not format and not tools.forced:
            raise InputError(
                "This model has no known format for calling tools by its own choice. Set tool_call_parser "
                '(--tool-call-parser), or set tool_choice to "required" or to one tool.',
                "tools",
            )
        constraint = None if tools and tools.forced else params.structured_outputs
        if constraint:
            self._refuse_control_tokens(constraint)
        matcher = None
        if constraint or (tools and (tools.forced or tools.strict)):
            matcher, format = self._matcher(thinking, start, constraint, tools, format)
        if not thinking and not format:
            return matcher, None
        markers = self._markers(thinking, format) if params.skip_special_tokens else {}
        return matcher, Reading(
            thinking,
            start,
            format,
            tools.schemas if tools else {},
            one_call=bool(tools and not tools.parallel and not matcher),
            calls_or_content=constraint is not None,
            markers={
                id: text
                for text, id in markers.items()
                if id is not None and not self._tokenizer.decode([id], True)
            },
        )

    def options_for(self, effort: str) -> dict[str, object]:
        """The chat template's variables for a `reasoning_effort`. Few templates know more than on and off."""
        is_on, template = effort != "none", self._tokenizer.chat_template
        if effort not in EFFORTS:
            if "reasoning_effort" in template:  # It may have levels of its own.
                return {"reasoning_effort": effort}
            raise InputError(
                f"reasoning_effort is one of {', '.join(EFFORTS)}, not {effort!r:.40}.", "reasoning_effort"
            )
        own = {
            name: values[is_on]
            for name, values in SWITCHES.items()
            if re.search(rf"\b{name} is (not )?defined", template)
        }
        return {"reasoning_effort": effort, "enable_thinking": is_on, **own}

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        # An id that pads the vocabulary has no text. A decoder may strip a lone space, but not a second.
        if self._vocabulary is not None and self._tokenizer.decode([token, token]):
            return self._vocabulary.decode_bytes([token])
        return self._tokenizer.decode([token]).encode()

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer | None:
        try:
            return self.compiler.vocabulary()
        except InputError:
            return None

    def _matcher(
        self,
        thinking: Thinking | None,
        start: Start,
        constraint: StructuredOutputsParams | None,
        tools: Tools | None,
        own: CallFormat | None,
    ) -> tuple[LLMatcher | None, CallFormat | None]:
        """Calls are in the model's own format if that can be held to the schemas, and else in JSON."""
        schemas = copy.deepcopy(tools.schemas) if tools else {}
        for schema in schemas.values():
            close_objects(schema)
        after_text = bool(tools and not tools.forced and not constraint)
        formats = [own] if after_text or not tools else [*filter(None, [own]), CALL_FORMATS["hermes"]]
        for format in formats:
            grammar = Grammar(self._markers(thinking, format))
            try:
                options = [grammar.constraint(constraint)] if constraint else []
                if tools and format:
                    options.append(format.calls(grammar, schemas, tools.parallel, after_text))
                answer = " | ".join(options)
                whole = f"{thinking.rule(grammar, start)} ({answer})" if thinking else answer
                return self.compiler.matcher(grammar.dump(whole)), format
            except Inexact:
                continue
            except InputError as error:
                names = ["structured_outputs"] * bool(constraint) + ["tools"] * bool(tools)
                raise InputError(f"Cannot use {' with '.join(names)}: {error}.", names[0]) from None
        return None, own

    def _refuse_control_tokens(self, constraint: StructuredOutputsParams) -> None:
        """llguidance would force the token, and then refuse it for not being text."""
        text = "\n".join(filter(None, [constraint.regex, *(constraint.choice or ())]))[:MAX_SIZE]
        if text and (token := next((token for token in self._tokenizer.controls if token in text), None)):
            raise InputError(
                f"Cannot use structured_outputs: {token} is one of this model's control tokens, which no "
                "text matches. Name it without quotes in a Lark grammar.",
                "structured_outputs",
            )

    def _markers(self, thinking: Thinking | None, format: CallFormat | None) -> dict[str, int | None]:
        """With the ids of those that are control tokens."""
        markers = ((thinking.open, thinking.close) if thinking else ()) + (format.markers if format else ())
        return {text: self._tokenizer.controls.get(text) for text in markers}


def _choose(formats: Mapping[str, Format], name: str, template: str) -> str:
    fitting = (name for name, format in formats.items() if all(hint in template for hint in format.hints))
    return next(fitting, "none") if name == "auto" else name
