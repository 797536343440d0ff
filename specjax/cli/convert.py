"""`specjax convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A drafter in the speculators layout.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    to: Annotated[str, typer.Option(help="speculators or zlab.")],
    target: Annotated[str | None, typer.Option(help="Its target, if not the one that it names.")] = None,
) -> None:
    """Write a drafter for other engines, with the tensors that it borrows from its target."""
    from specjax.drafters.publishing import export

    export(source, out.expanduser(), to.lower().replace("-", ""), target)
    print(out)
