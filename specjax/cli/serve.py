"""The `specjax serve` command, which starts the gRPC and HTTP server from a vLLM-style launch line."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from specjax.cli.options import ENGINE_FLAGS, Model, engine_settings, flags_of, given_settings, with_flags
from specjax.cli.vllm_flags import translate
from specjax.config import EngineConfig
from specjax.errors import InputError
from specjax_serving.settings import ServerConfig

_FLAGS = ENGINE_FLAGS | flags_of(EngineConfig, ["model", "enable_prefix_caching"]) | flags_of(ServerConfig)
# vLLM takes this list as one JSON value, where other lists repeat their flag.
_FLAGS["allowed_origins"] = _FLAGS["allowed_origins"]._replace(type=str)


class ServeCommand(TyperCommand):
    """A command that translates a `vllm serve` launch line before it parses the flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [param for param in self.get_params(ctx) if getattr(param, "is_flag", False)]
        switches = {name.lstrip("-") for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
        return super().parse_args(ctx, translate(args, switches))


@with_flags(_FLAGS)
def serve(
    model: Model,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse the KV cache across requests.")] = True,
    enable_auto_tool_choice: Annotated[bool, typer.Option(help="Has no effect, as it is always on.")] = True,
    config: Annotated[str | None, typer.Option(help="A YAML file of flags. The command line wins.")] = None,
    **flags: Any,
) -> None:
    """Serve MODEL over gRPC and the OpenAI HTTP API. This command takes the flags of `vllm serve`."""
    engine = EngineConfig(model=model, enable_prefix_caching=enable_prefix_caching, **engine_settings(flags))
    given = given_settings(ServerConfig, flags)
    if origins := given.get("allowed_origins"):
        try:
            given["allowed_origins"] = json.loads(origins) if origins.startswith("[") else origins.split(",")
        except ValueError:
            raise InputError(f"--allowed-origins must be a JSON list, not {origins!r}.") from None
    if key := os.environ.get("SPECJAX_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key])
    settings = ServerConfig.of(**given)

    from specjax_serving import server

    server.serve(engine, settings)
