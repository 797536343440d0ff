"""A model's formats for thinking and tool calls, and the grammar and parsing that they give a request."""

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
from specjax.replies.formats.base import Setting
from specjax.replies.formats.shapes import Inexact
from specjax.replies.grammar import MAX_SIZE, Grammar
from specjax.replies.parser import ParserConfig
from specjax.replies.schemas import close_objects
from specjax.replies.thinking import EFFORTS, SWITCHES, THINKING, Start, Thinking
from specjax.replies.tools import Tools

Format = TypeVar("Format", Thinking, CallFormat)


class ReplyFormats:
    """The formats in which one model writes its thinking and its tool calls.

    `reasoning_parser` and `tool_call_parser` are the formats' names, as in vLLM, or "none". The settings of
    the same names choose them, and "auto" detects them from the chat template.
    """

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self.compiler = tokenizer, Compiler(tokenizer, vocab_size, eos_ids)
        self.reasoning_parser = _choose(THINKING, config.reasoning_parser, tokenizer.chat_template)
        self.tool_call_parser = _choose(CALL_FORMATS, config.tool_call_parser, tokenizer.chat_template)

    def plan(
        self, prompt: Sequence[int], params: SamplingParams, tools: Tools | None, may_think: bool = True
    ) -> tuple[LLMatcher | None, ParserConfig | None]:
        """Return a request's grammar matcher, and the settings with which its replies are parsed.

        The matcher is None if nothing constrains the reply, and the `ParserConfig` is None if all of the
        reply is content. With `may_think` false, the grammar applies from the first token and no thinking is
        parsed.
        """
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
        return matcher, ParserConfig(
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
        """Return the chat template's variables for a `reasoning_effort`.

        Few templates know more than on and off, so the level is also given as those switches.
        """
        is_on, template = effort != "none", self._tokenizer.chat_template
        if effort not in EFFORTS:
            if "reasoning_effort" in template:  # The template may have levels of its own.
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
        """Return the bytes that a token adds to the text, which may be only part of a character."""
        # An id that only pads the vocabulary has no text. To detect that, the token is decoded twice over,
        # since a decoder may strip a lone space but not a second one.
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
        """Compile the grammar of a whole reply, and return its matcher and the format of its tool calls.

        Calls are in the model's `own` format if a grammar for that format can enforce the schemas. Otherwise
        they are in the hermes format, which is JSON. If free text may come before the calls, only the model's
        own format is tried, and if that fails the reply is left unconstrained.
        """
        schemas = copy.deepcopy(tools.schemas) if tools else {}
        for schema in schemas.values():
            close_objects(schema)
        after_text = bool(tools and not tools.forced and not constraint)
        setting: Setting = "after_text" if after_text else "beside_constraint" if constraint else "alone"
        formats = [own] if after_text or not tools else [*filter(None, [own]), CALL_FORMATS["hermes"]]
        for format in formats:
            grammar = Grammar(self._markers(thinking, format))
            try:
                options = [grammar.constraint(constraint)] if constraint else []
                if tools and format:
                    options.append(format.calls(grammar, schemas, tools.parallel, setting))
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
        """Refuse a regex or a choice that spells out one of the model's control tokens.

        llguidance would force the token, and then reject it for not being text.
        """
        text = "\n".join(filter(None, [constraint.regex, *(constraint.choice or ())]))[:MAX_SIZE]
        if text and (token := next((token for token in self._tokenizer.controls if token in text), None)):
            raise InputError(
                f"Cannot use structured_outputs: {token} is one of this model's control tokens, which no "
                "text matches. Name it without quotes in a Lark grammar.",
                "structured_outputs",
            )

    def _markers(self, thinking: Thinking | None, format: CallFormat | None) -> dict[str, int | None]:
        """Return the formats' markers, each with its id if it is a control token, and else with None."""
        markers = ((thinking.open, thinking.close) if thinking else ()) + (format.markers if format else ())
        return {text: self._tokenizer.controls.get(text) for text in markers}


def _choose(formats: Mapping[str, Format], name: str, template: str) -> str:
    """Return `name`, or for "auto" the first format whose hints are all in the chat template."""
    fitting = (name for name, format in formats.items() if all(hint in template for hint in format.hints))
    detected = next(fitting, "none")
    # The first Magistral writes <think> and not [THINK], and vLLM's parser `mistral` reads that too.
    return detected if name == "auto" or (name, detected) == ("mistral", "qwen3") else name
