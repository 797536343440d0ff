"""Reading an OpenAI batch file, which has one request on each line."""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash

from specjax.errors import InputError
from specjax_serving.errors import Failure, Invalid, NotFound, TooLarge, as_failure
from specjax_serving.http_api.routes import ROUTES
from specjax_serving.model import parse_json
from specjax_serving.settings import ServerConfig

# What may surround a line's JSON. Files that were joined end to end have byte order marks in the middle.
_PADDING = " \t\r\n\ufeff\x1a"


@dataclass
class Line:
    """A line of the input: a request with its parsed `body`, or else the `failure` that says what is wrong.

    `digest` changes whenever the request does, whatever the line's place or spacing.
    """

    number: int
    custom_id: str | int | None = None
    url: str = ""
    body: Any = None
    digest: str = ""
    failure: Failure | None = None


class InputFile:
    """The lines of a batch file that are not blank. It can be iterated over again, but not twice at once.

    `config` must list the served model's names.
    """

    def __init__(self, path: Path, copy: IO[bytes], config: ServerConfig) -> None:
        self.path, self._copy, self._config = path, copy, config

    @classmethod
    @contextmanager
    def open(cls, path: Path, config: ServerConfig, folder: Path | None) -> Iterator[InputFile]:
        """Copy a file to a temporary one in `folder`, so that it may be a pipe, or change during the run."""
        with ExitStack() as stack:
            try:
                # The file has no buffer of its own, which closing it would try to write to a full disk again.
                copy = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                writer = io.BufferedWriter(copy)
                writer.writelines(_lines(path))
                writer.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot copy {path} to {folder or 'a temporary file'}: {error.strerror}. Make room, "
                    "or give another --output-tmp-dir."
                ) from None
            yield cls(path, io.BufferedReader(copy), config)

    def __iter__(self) -> Iterator[Line]:
        self._copy.seek(0)
        for number, text in enumerate(self._copy, 1):
            if text.strip():
                line = Line(number)
                try:
                    self._parse(text, line)
                except Exception as error:
                    line.failure = as_failure(error)
                yield line

    def _parse(self, text: bytes, line: Line) -> None:
        """Fill in a line's fields. The custom_id comes first, so that any later error can be told by it."""
        readable = text.decode(errors="replace")
        fields = parse_json(readable.rstrip(), "The line")
        if type(custom_id := fields.get("custom_id")) not in (str, int):
            raise Invalid('Each request needs a custom_id of its own, such as "request-1".', "custom_id")
        line.custom_id = custom_id
        if readable.encode() != text:
            raise Invalid("The line is not valid UTF-8. Save the file as UTF-8.")
        if str(fields.get("method", "POST")).upper() != "POST":
            raise Invalid('method must be "POST".', "method")
        url, given = fields.get("url"), fields.get("body")
        if not isinstance(url, str) or url not in ROUTES:
            raise Invalid(f"url must be one of {', '.join(ROUTES)}, not {url!r:.80}.", "url")
        if not isinstance(given, dict):
            raise Invalid("body must be a JSON object with the request's fields.", "body")
        line.url, line.digest = url, xxhash.xxh3_128_hexdigest(json.dumps([custom_id, url, given]).encode())
        if len(text) > (limit := self._config.max_request_bytes):
            raise TooLarge(f"The line is over the limit of {limit} bytes (--max-request-bytes).")
        line.body, names = ROUTES[url].body.read(given), self._config.served_model_name
        if line.body.stream:
            raise Invalid("A request in a batch cannot be streamed. Remove stream.", "stream")
        if (name := line.body.model) and name not in names:
            raise NotFound(
                f"The model {name[:200]!r} is not {names[0]!r}. Change it, or add it to --served-model-name.",
                "model",
            )


def _lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines in UTF-8. An invalid byte is kept as it is, so that it fails only its line."""
    try:
        with path.open("rb") as raw:
            for line in io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape"):
                yield line.strip(_PADDING).encode(errors="surrogateescape") + b"\n"
    except OSError as error:
        raise InputError(f"Cannot read --input-file {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
