"""Reading a chat template that a user gives in place of the model's."""

from __future__ import annotations

import os
from pathlib import Path

import jinja2

from specjax.errors import InputError


def read_template(given: str, name: str = "--chat-template") -> str:
    """Return the Jinja source for the setting `name`, which is a file's path or the template itself."""
    if "{" not in given or os.path.isfile(given):  # noqa: PTH113  Path raises if the name is too long.
        try:
            given = Path(given).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {name}: {error}. Give a Jinja file in UTF-8.") from None
    try:
        list(jinja2.Environment().lex(given))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{name} is not valid Jinja at line {error.lineno}: {error}.") from None
    return given
