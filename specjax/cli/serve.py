"""The `specjax serve` command, which starts the gRPC and HTTP server from a vLLM-style launch line."""

from __future__ import annotations

import json
import os
from typing import Any

from typer.core import TyperCommand

from specjax.cli.options import (
    ENGINE_FLAGS,
    Flag,
    Model,
    engine_settings,
    flags_of,
    given_settings,
    with_flags,
)
from specjax.cli.vllm_flags import translate
from specjax.config import EngineConfig
from specjax.errors import InputError
from specjax_serving.settings import ServerConfig

# The flags of a launch line. A command that takes them is a `ServeCommand`, and passes them to `configs`.
FLAGS = ENGINE_FLAGS | flags_of(EngineConfig, ["model"]) | flags_of(ServerConfig)
# vLLM takes this list as one JSON value, where other lists repeat their flag.
FLAGS["allowed_origins"] = FLAGS["allowed_origins"]._replace(type=str)
FLAGS["enable_prefix_caching"] = FLAGS["enable_prefix_caching"]._replace(default=True)
FLAGS["enable_auto_tool_choice"] = Flag(bool, "Has no effect, as it is always on.", default=True)
FLAGS["config"] = Flag(str, "A YAML file of flags. The command line wins.")


class ServeCommand(TyperCommand):
    """A command that translates a `vllm serve` launch line before it parses the flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [param for param in self.get_params(ctx) if getattr(param, "is_flag", False)]
        switches = {name.lstrip("-") for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
        return super().parse_args(ctx, translate(args, switches))


def configs(model: str, flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    """Return the engine's and the server's settings, from the values that a command got for `FLAGS`."""
    engine = EngineConfig(model=model, **engine_settings(flags))
    given = given_settings(ServerConfig, flags)
    if origins := given.get("allowed_origins"):
        try:
            given["allowed_origins"] = json.loads(origins) if origins.startswith("[") else origins.split(",")
        except ValueError:
            raise InputError(f"--allowed-origins must be a JSON list, not {origins!r}.") from None
    if key := os.environ.get("SPECJAX_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key])
    return engine, ServerConfig.of(**given)


@with_flags(FLAGS)
def serve(model: Model, **flags: Any) -> None:
    """Serve MODEL over gRPC and the OpenAI HTTP API. This command takes the flags of `vllm serve`."""
    engine, settings = configs(model, flags)

    from specjax_serving import server

    server.serve(engine, settings)
