"""A model's formats for thinking and tool calls, and the grammar and parsing that they give a request."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from specjax.checkpoint import Tokenizer
from specjax.checkpoint.harmony import CALL, END, MARKERS, RETURN, is_harmony
from specjax.config import EngineConfig, SamplingParams, StructuredOutputsParams
from specjax.errors import InputError
from specjax.replies import harmony
from specjax.replies.compiler import Compiler
from specjax.replies.formats import CALL_FORMATS, CallFormat
from specjax.replies.formats.base import Setting
from specjax.replies.formats.shapes import Inexact
from specjax.replies.grammar import MAX_SIZE, Grammar
from specjax.replies.harmony.grammar import reply_matcher
from specjax.replies.harmony.headers import Opening
from specjax.replies.harmony.parser import HarmonyConfig
from specjax.replies.parser import ParserConfig
from specjax.replies.thinking import EFFORTS, SWITCHES, THINKING, Start, Thinking
from specjax.replies.tools import Tools

Format = TypeVar("Format", Thinking, CallFormat)


class ReplyFormats:
    """The formats in which one model writes its thinking and its tool calls.

    `reasoning_parser` and `tool_call_parser` are the formats' names, as in vLLM, or "none". The settings of
    the same names choose them, and "auto" detects them from the chat template. `eos_ids` are the tokens that
    end a reply.
    """

    def __init__(
        self, config: EngineConfig, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self.eos_ids = tokenizer, frozenset(eos_ids)
        if _uses_harmony(config, tokenizer):
            self.reasoning_parser = "none" if config.reasoning_parser == "none" else harmony.REASONING_PARSER
            self.tool_call_parser = "none" if config.tool_call_parser == "none" else harmony.TOOL_CALL_PARSER
            # Some copies of gpt-oss do not list CALL as an end of text, and would make up the tool's result.
            ends = {id for marker in (CALL, RETURN) if (id := tokenizer.controls[marker]) < vocab_size}
            self.eos_ids = (self.eos_ids | ends) - {tokenizer.controls[END]}
        else:
            self.reasoning_parser = _choose(THINKING, config.reasoning_parser, tokenizer.chat_template)
            self.tool_call_parser = _choose(CALL_FORMATS, config.tool_call_parser, tokenizer.chat_template)
        self.compiler = Compiler(tokenizer, vocab_size, self.eos_ids)

    def plan(
        self, prompt: Sequence[int], params: SamplingParams, tools: Tools | None, may_think: bool = True
    ) -> tuple[LLMatcher | None, ParserConfig | None]:
        """Return a request's grammar matcher, and the settings with which its replies are parsed.

        The matcher is None if nothing constrains the reply, and the `ParserConfig` is None if all of the
        reply is content. With `may_think` false, the grammar applies from the first token and no thinking is
        parsed.
        """
        forbids_calls = bool(tools and tools.choice == "none")
        tools = None if forbids_calls else tools
        if tools and self.tool_call_parser == "none" and not tools.forced:
            raise InputError(
                "This model has no known format for calling tools by its own choice. Set tool_call_parser "
                '(--tool-call-parser), or set tool_choice to "required" or to one tool.',
                "tools",
            )
        constraint = None if tools and tools.forced else params.structured_outputs
        if constraint:
            self._refuse_control_tokens(constraint)
        if may_think and _names_harmony(self.reasoning_parser, self.tool_call_parser):
            return self._plan_harmony(prompt, params, constraint, tools, forbids_calls)
        thinking = THINKING.get(self.reasoning_parser) if may_think else None
        start = thinking.start(self._tokenizer, prompt) if thinking else "closed"
        thinking = None if start == "closed" else thinking
        matcher, format = None, CALL_FORMATS.get(self.tool_call_parser) if tools else None
        if constraint or (tools and (tools.forced or tools.strict)):
            matcher, format = self._matcher(thinking, start, constraint, tools, format)
        if not thinking and not format:
            return matcher, None
        return matcher, ParserConfig(
            thinking,
            start,
            format,
            tools.schemas if tools else {},
            one_call=bool(tools and not tools.parallel and not matcher),
            calls_or_content=constraint is not None,
            markers=self._skipped(self._markers(thinking, format), params),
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

    def _plan_harmony(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        constraint: StructuredOutputsParams | None,
        tools: Tools | None,
        forbids_calls: bool,
    ) -> tuple[LLMatcher | None, ParserConfig]:
        """Do the work of `plan` for gpt-oss."""
        # A call would leave the reply without an answer, so a grammar enforces a `tool_choice` of none,
        # unless the request sets its own end, which a grammar would override.
        must_answer = forbids_calls and not (params.min_tokens or params.ignore_eos)
        has_grammar = bool(constraint or must_answer or (tools and (tools.forced or tools.strict)))
        config = HarmonyConfig(
            schemas=tools.schemas if tools else {},
            one_call=bool(tools and not tools.parallel and not has_grammar),
            calls_or_content=constraint is not None,
            markers=self._skipped(MARKERS, params),
            opening=Opening.of(self._tokenizer, prompt),
            has_reasoning=self.reasoning_parser != "none",
        )
        if not has_grammar:
            return None, config
        try:
            return reply_matcher(self.compiler, self._tokenizer, config, constraint, tools), config
        except InputError as error:
            raise _unusable(error, constraint, tools) from None

    def _skipped(self, markers: Iterable[str], params: SamplingParams) -> dict[int, str]:
        """Return the markers that the detokeniser leaves out of a request's text, by token id."""
        ids = {text: self._tokenizer.controls.get(text) for text in markers if params.skip_special_tokens}
        return {
            id: text for text, id in ids.items() if id is not None and not self._tokenizer.decode([id], True)
        }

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
        schemas = tools.closed_schemas() if tools else {}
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
                raise _unusable(error, constraint, tools) from None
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


def _unusable(
    error: InputError, constraint: StructuredOutputsParams | None, tools: Tools | None
) -> InputError:
    """Return the error for a grammar that cannot be compiled, which names the fields that it came from."""
    names = ["structured_outputs"] * bool(constraint) + ["tools"] * bool(tools or not constraint)
    return InputError(f"Cannot use {' with '.join(names)}: {error}.", names[0])


def _names_harmony(reasoning_parser: str, tool_call_parser: str) -> bool:
    return reasoning_parser == harmony.REASONING_PARSER or tool_call_parser == harmony.TOOL_CALL_PARSER


def _uses_harmony(config: EngineConfig, tokenizer: Tokenizer) -> bool:
    """Whether the model writes Harmony, as a setting or its template says. No other parser goes with that."""
    missing = [marker for marker in MARKERS if marker not in tokenizer.controls]
    if not _names_harmony(config.reasoning_parser, config.tool_call_parser):
        if missing or not is_harmony(tokenizer.chat_template):
            return False
    elif missing:
        raise InputError(
            f"The parsers {harmony.REASONING_PARSER} and {harmony.TOOL_CALL_PARSER} read gpt-oss's Harmony "
            f"format, and this model's tokenizer has no {missing[0]}. Leave reasoning_parser and "
            "tool_call_parser out."
        )
    own = {"reasoning_parser": harmony.REASONING_PARSER, "tool_call_parser": harmony.TOOL_CALL_PARSER}
    for setting, name in own.items():
        if (given := getattr(config, setting)) not in ("auto", "none", name):
            raise InputError(
                f"This model writes the Harmony format, which the {setting} {given} cannot read. Set it to "
                f"{name}, or leave it out.",
                setting,
            )
    return True


def _choose(formats: Mapping[str, Format], name: str, template: str) -> str:
    """Return `name`, or for "auto" the first format whose hints are all in the chat template."""
    fitting = (name for name, format in formats.items() if all(hint in template for hint in format.hints))
    detected = next(fitting, "none")
    # The first Magistral writes <think> and not [THINK], and vLLM's parser `mistral` reads that too.
    return detected if name == "auto" or (name, detected) == ("mistral", "qwen3") else name
