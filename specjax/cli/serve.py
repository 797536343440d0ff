"""The `specjax serve` command, which starts the gRPC and HTTP server from a vLLM-style launch line."""

from __future__ import annotations

import json
import os
from typing import Any, get_args

from typer.core import TyperCommand

from specjax.cli.options import Flag, Model, engine_settings, flags_of, given_settings, with_flags
from specjax.cli.vllm_flags import translate
from specjax.config import EngineConfig
from specjax.config.base import log
from specjax.config.engine import PARSER_ALIASES, ReasoningParser, ToolCallParser
from specjax.errors import InputError, suggest
from specjax_serving.settings import ServerConfig

# The flags of a launch line. A command that takes them is a `ServeCommand`, and passes them to `configs`.
FLAGS = flags_of(EngineConfig, ["model", *ServerConfig.model_fields]) | flags_of(ServerConfig)
# vLLM takes this list as one JSON value, where other lists repeat their flag.
FLAGS["allowed_origins"] = FLAGS["allowed_origins"]._replace(type=str)
FLAGS["config"] = Flag(str, "A YAML file of flags. The command line wins.")
_ON_BY_DEFAULT = "enable_prefix_caching", "enable_auto_tool_choice"
FLAGS |= {name: FLAGS[name]._replace(default=True) for name in _ON_BY_DEFAULT}


class ServeCommand(TyperCommand):
    """A command that translates a `vllm serve` launch line before it parses the flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = translate(args, self.get_params(ctx))
        is_asked_for = "--enable-auto-tool-choice" in words
        rest = super().parse_args(ctx, words)
        # Automatic tool choice is always on, but only a line that asks for it insists on a parser.
        if "enable_auto_tool_choice" in ctx.params:
            ctx.params["enable_auto_tool_choice"] &= is_asked_for
        return rest


def configs(model: str, flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    """Return the engine's and the server's settings, from the values that a command got for `FLAGS`."""
    # The defaults for requests are in both classes. The server keeps them, and passes them on as it loads.
    own = {name: value for name, value in flags.items() if name not in ServerConfig.model_fields}
    for name, parsers in (("reasoning_parser", ReasoningParser), ("tool_call_parser", ToolCallParser)):
        if own.get(name) and own[name] not in (*get_args(parsers), *PARSER_ALIASES[name]):
            is_needed = name == "tool_call_parser" and bool(flags.get("enable_auto_tool_choice"))
            _report_unknown_parser(name, own.pop(name), get_args(parsers), is_needed)
    engine = EngineConfig(model=model, **engine_settings(own))
    given = given_settings(ServerConfig, flags)
    if origins := given.get("allowed_origins"):
        try:
            given["allowed_origins"] = json.loads(origins) if origins.startswith("[") else origins.split(",")
        except ValueError:
            raise InputError(f"--allowed-origins must be a JSON list, not {origins!r}.") from None
    if key := os.environ.get("SPECJAX_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key])
    return engine, ServerConfig.of(**given)


def _report_unknown_parser(name: str, value: str, parsers: tuple[str, ...], is_needed: bool) -> None:
    flag, advice = f"--{name.replace('_', '-')}", suggest(value, parsers)
    if is_needed:
        raise InputError(
            f"specjax has no tool call parser {value!r}, which --enable-auto-tool-choice needs. {advice} "
            f"Without {flag}, specjax looks for a format that it knows in the chat template."
        )
    log.warning("%s %s has no effect, as specjax has no such parser. %s", flag, value, advice)


@with_flags(FLAGS)
def serve(model: Model, **flags: Any) -> None:
    """Serve MODEL over gRPC and the OpenAI HTTP API. This command takes the flags of `vllm serve`."""
    engine, settings = configs(model, flags)

    from specjax_serving import server

    server.serve(engine, settings)
