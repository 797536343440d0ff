"""The `specjax` command. Its modules import JAX only once a command runs, so that --help answers at once."""

from __future__ import annotations

import io
import logging
import os
import sys
from typing import Annotated

import typer

import specjax
from specjax.cli import bench, convert, doctor, generate, inspect, learned, run_batch, serve, train, tune
from specjax.errors import SpecjaxError

app = typer.Typer(
    help="Fast, exact speculative decoding for LLMs in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),  # As in vLLM, --a_b means --a-b.
    },
)
for command in (
    generate.generate,
    bench.bench,
    tune.tune,
    train.train,
    learned.learned,
    convert.convert,
    inspect.inspect,
    doctor.doctor,
):
    app.command()(command)
app.command(cls=serve.ServeCommand)(serve.serve)
app.command(cls=serve.ServeCommand)(run_batch.run_batch)


def _print_version(asked: bool) -> None:
    if asked:
        print(specjax.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", "-v", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Declare the options that come before a command's name."""


def main(args: list[str] | None = None) -> None:
    """Run a command. A user's mistake becomes one message on stderr and exit status 2."""
    logging.basicConfig(format="%(message)s")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    try:
        app(args, prog_name="specjax", obj=sys.argv[1:] if args is None else args)
    except SpecjaxError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def convert_main() -> None:
    """Run the `specjax-convert` program, which is the same as `specjax convert`."""
    main(["convert", *sys.argv[1:]])
