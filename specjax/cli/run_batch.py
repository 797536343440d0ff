"""The `specjax run-batch` command, which answers the requests in an OpenAI batch file."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli.options import Model, with_flags
from specjax.cli.serve import FLAGS, configs
from specjax.config.base import log
from specjax.errors import InputError

# The server's flags that concern its ports and clients, which a batch does not have.
_SERVER_ONLY = re.compile(
    "allowed_origins|api_key|grpc.*|max_num_queued_reqs|root_path|shutdown_timeout|ssl_.*|stall_timeout"
)


@with_flags(FLAGS)
def run_batch(
    model: Model,
    input_file: Annotated[
        str, typer.Option("--input-file", "-i", help="A file with a request on each line.")
    ],
    output_file: Annotated[
        str, typer.Option("--output-file", "-o", help="The file of results. If it exists, the run resumes.")
    ],
    output_tmp_dir: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, writable=True, help="Where to keep a copy of the input."),
    ] = None,
    max_inflight: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most requests in flight. Default: twice what can run, and at least 64."
        ),
    ] = None,
    enable_metrics: Annotated[
        bool, typer.Option(help="Serve Prometheus metrics on --host and --port.")
    ] = False,
    **flags: Any,
) -> None:
    """Answer the requests in an OpenAI batch file. This command takes the flags of `vllm run-batch`.

    If a run is stopped, the same command goes on from where it was.
    """
    files = _local_path("--input-file", input_file), _local_path("--output-file", output_file)
    for name, value in flags.items():
        if value and (_SERVER_ONLY.fullmatch(name) or (name in ("host", "port") and not enable_metrics)):
            log.warning("--%s has no effect in run-batch.", name.replace("_", "-"))
            flags[name] = None
    engine, settings = configs(model, flags)
    try:
        from specjax_serving.batch import runner

        runner.run_batch(
            engine, settings, runner.BatchConfig(*files, output_tmp_dir, max_inflight, enable_metrics)
        )
    except KeyboardInterrupt:
        print("Stopped. The finished results are kept. Run the same command again to go on.", file=sys.stderr)
        raise typer.Exit(130) from None


def _local_path(flag: str, given: str) -> Path:
    if re.match(r"[A-Za-z][\w+.-]*://", given):
        raise InputError(
            f"specjax does not support a URL as {flag}. Give a local file, and copy it yourself."
        )
    if given in ("", "-"):
        raise InputError(f"{flag} needs the name of a file. For standard input, give -i /dev/stdin.")
    return Path(given).expanduser()
