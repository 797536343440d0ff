"""`specjax serve`."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from specjax.cli.options import ENGINE_FLAGS, Flag, Model, json_object, split_flags, with_flags
from specjax.cli.vllm_flags import translate
from specjax.config import EngineConfig
from specjax.errors import InputError
from specjax_serving.settings import ServerConfig

_FLAGS = {
    "host": Flag(str, "Default: 127.0.0.1. 0.0.0.0 is every interface."),
    "port": Flag(int, "Of HTTP. Default: 8000; 0 is any free one."),
    "grpc_port": Flag(int, "Default: 50051, moved by as much as --port is from 8000."),
    "grpc": Flag(bool, "Serve gRPC on --port, and no HTTP."),
    "served_model_name": Flag(list[str], "The names that clients may use. Default: MODEL."),
    "api_key": Flag(list[str], "Keys, of which clients need one. Default: SPECJAX_API_KEY or VLLM_API_KEY."),
    "ssl_certfile": Flag(str, "A PEM certificate. It turns TLS on for both protocols."),
    "ssl_keyfile": Flag(str, "Its key, if that is a file of its own."),
    "ssl_ca_certs": Flag(str, "The authorities of clients' certificates."),
    "ssl_cert_reqs": Flag(int, "2 requires a certificate of each client."),
    "allowed_origins": Flag(str, 'The web origins that may call it, such as ["https://example.com"].'),
    "root_path": Flag(str, "The prefix that a proxy strips."),
    "chat_template": Flag(str, "A Jinja file or text, in place of the model's."),
    "default_chat_template_kwargs": Flag(str, 'JSON, such as {"enable_thinking": false}.'),
    "reasoning_parser": Flag(str, "How the model marks its thinking, or none. Default: by its template."),
    "tool_call_parser": Flag(str, "How it writes tool calls, or none. Default: by its template."),
    "generation_config": Flag(str, "Sampling defaults: auto (the model's), vllm (none) or a folder."),
    "override_generation_config": Flag(str, 'JSON, such as {"temperature": 0.6}.'),
    "enable_force_include_usage": Flag(bool, "Put usage into every streamed chunk."),
    "max_logprobs": Flag(int, "Default and most: 20."),
    "max_num_queued_reqs": Flag(int, "Requests held at once, running ones included. Default: at least 1024."),
    "max_request_bytes": Flag(int, "The largest body or message. Default: 16M."),
    "stall_timeout": Flag(float, "Seconds that a client may stop sending or reading. Default: 60."),
    "engine_timeout": Flag(float, "Seconds after which a step counts as a fault. Default: 600."),
    "shutdown_timeout": Flag(float, "Seconds to drain for. Default: 30."),
    "log_stats_interval": Flag(float, "Seconds between lines of statistics. Default: 10."),
    "disable_log_stats": Flag(bool, "Leave those lines out."),
    "disable_uvicorn_access_log": Flag(bool, "Leave out the line for each HTTP request."),
    "data_parallel_size": Flag(int, "Copies of the model, each on its own devices.", ("-dp",)),
    "num_gpu_blocks_override": Flag(int, "The size of the KV cache, in 16-token pages."),
    "config": Flag(str, "A YAML file of flags. The command line wins."),
}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [param for param in self.get_params(ctx) if getattr(param, "is_flag", False)]
        switches = {name.lstrip("-") for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
        return super().parse_args(ctx, translate(args, switches))


@with_flags(ENGINE_FLAGS | _FLAGS)
def serve(
    model: Model,
    seed: Annotated[int | None, typer.Option(help="Seeds the requests that have no seed.")] = None,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse the pages of earlier requests.")] = True,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option(help="For vLLM's launch lines: it is always on.")
    ] = True,
    **flags: Any,
) -> None:
    """Serve MODEL over gRPC and the OpenAI HTTP API. It takes the flags of `vllm serve`."""
    settings, _ = split_flags(flags)
    engine = EngineConfig(model=model, seed=seed, enable_prefix_caching=enable_prefix_caching, **settings)
    given = {name: flags[name] for name in ServerConfig.model_fields if flags[name] is not None}
    for name in given.keys() & {"default_chat_template_kwargs", "override_generation_config"}:
        given[name] = json_object(f"--{name.replace('_', '-')}", given[name])
    if origins := given.get("allowed_origins"):
        try:
            given["allowed_origins"] = json.loads(origins) if origins.startswith("[") else origins.split(",")
        except ValueError:
            raise InputError(f"--allowed-origins must be a JSON list, not {origins!r}.") from None
    if key := os.environ.get("SPECJAX_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key])
    config = ServerConfig.of(**given)

    from specjax_serving import server

    server.serve(engine, config)
