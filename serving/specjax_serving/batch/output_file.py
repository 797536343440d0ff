"""The output of a batch, which is also the only record from which a later run resumes.

A result is appended as soon as its request ends, and the lines are put into the input's order at the end. The
`id` of a result is `specjax-batch-VERSION-MODEL-REQUEST`. Its last two parts are digests, by which a later
run tells whether the result still answers its input.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pydantic_core
import xxhash

from specjax.errors import InputError, SpecjaxError
from specjax_serving.batch.input_file import Line
from specjax_serving.errors import Failure
from specjax_serving.http_api import wire
from specjax_serving.http_api.routes import ROUTES

FORMAT_VERSION = 1

_ID = f"specjax-batch-{FORMAT_VERSION}-"
_LINE_START = b'{"id":"' + _ID.encode()
_ADVICE = "Give another --output-file, or delete this one to start again."


class Span(NamedTuple):
    """The place of a result in the file, in bytes."""

    start: int
    length: int


class OutputFile:
    """A locked file of results. `results` has the place of each, by the number of its line in the input."""

    def __init__(self, path: Path, file: BinaryIO, model: str) -> None:
        self.path, self._file, self._model = path, file, model
        self._model_digest = xxhash.xxh32_hexdigest(model.encode(errors="replace"))
        self.results: dict[int, Span] = {}
        self.failures = 0  # The number of results that are errors.
        self.first_failure: str | None = None

    @classmethod
    @contextmanager
    def open(cls, path: Path, model: str) -> Iterator[OutputFile]:
        """Open and lock a file, without changing it. A new file that stays empty is removed again."""
        if path.exists() and not path.is_file():
            raise InputError(f"--output-file {path} is not a regular file, which resuming needs. Name one.")
        real, is_new = path.resolve(), not path.exists()
        try:
            file = real.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot write --output-file {path}: {error.strerror}.") from None
        with file:
            _lock(file, real)
            try:
                yield cls(real, file, model)
            finally:
                if is_new and not os.fstat(file.fileno()).st_size:
                    real.unlink(missing_ok=True)

    def resume(self, requests: Mapping[str, int]) -> None:
        """Take over the results of earlier runs. `requests` has the line number of each request's digest.

        An error does not count as a result, since a new run may have settings under which it succeeds.
        """
        start, text = 0, b"\n"
        with self.path.open("rb") as reader:
            for number, text in enumerate(reader, 1):
                result = _parse(text)
                if result is not None:
                    if result["error"] is None:
                        self.results[self._request_of(result, requests)] = Span(start, len(text))
                elif not text.endswith(b"\n") and _LINE_START.startswith(
                    text.rstrip(b"\0")[: len(_LINE_START)]
                ):
                    self._file.truncate(start)  # The line was cut short, or a power cut left zeros.
                    return
                elif text.strip():
                    raise InputError(
                        f"{self.path} exists, and its line {number} is not a result that this release of "
                        f"specjax run-batch wrote. {_ADVICE}"
                    )
                start += len(text)
        if not text.endswith(b"\n"):
            self._append(b"\n")

    def add(self, line: Line, outcome: dict[str, Any] | Failure) -> None:
        """Append the reply to a line, or its error, in vLLM's form."""
        body: Any
        status, body, error = 200, outcome, None
        if isinstance(outcome, Failure):
            format = ROUTES[line.url].format if line.url else wire.CHAT
            status, body, error = outcome.http_status, None, format.error(outcome)
            error["error"]["line"] = line.number
            self.failures += 1
            self.first_failure = self.first_failure or f"line {line.number}: {outcome}"
        result = {
            "id": f"{_ID}{self._model_digest}-{line.digest or uuid.uuid4().hex}",
            "custom_id": line.custom_id,
            "response": {"status_code": status, "request_id": uuid.uuid4().hex, "body": body},
            "error": error,
        }
        self.results[line.number] = self._append(wire.to_json(result) + b"\n")

    def sync(self) -> None:
        """Wait until the results are on the disk, where they outlast a power cut too."""
        with self._writing():
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        """Put the results into the input's order, and drop the errors of earlier runs."""
        spans, end, in_order = [span for _, span in sorted(self.results.items())], 0, True
        for start, length in spans:
            in_order, end = in_order and start == end, start + length
        self.sync()
        if in_order and end == self._file.seek(0, os.SEEK_END):
            return
        copy = self.path.with_name(f".{self.path.name}.specjax-tmp")
        with self._writing():
            try:
                with copy.open("wb") as writer:
                    shutil.copymode(self.path, copy)
                    for start, length in spans:
                        writer.write(os.pread(self._file.fileno(), length, start).rstrip() + b"\n")
                    writer.flush()
                    os.fsync(writer.fileno())
            except BaseException:
                copy.unlink(missing_ok=True)
                raise
            copy.replace(self.path)

    def _request_of(self, result: dict[str, Any], requests: Mapping[str, int]) -> int:
        """Return the number of the input's line that an earlier result answers."""
        model, _, digest = result["id"].removeprefix(_ID).partition("-")
        if model != self._model_digest:
            raise InputError(f"{self.path} has the results of a model other than {self._model}. {_ADVICE}")
        if digest not in requests:
            raise InputError(
                f"{self.path} has a result for the custom_id {result.get('custom_id')!r:.80}, whose request "
                f"has since changed or left the input. Remove that result, or give another --output-file."
            )
        return requests[digest]

    def _append(self, text: bytes) -> Span:
        with self._writing():
            start, written = self._file.seek(0, os.SEEK_END), 0
            try:
                while written < len(text):
                    written += self._file.write(text[written:])
            except OSError:
                self._file.truncate(start)  # Otherwise another result could follow half a line.
                raise
        return Span(start, len(text))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SpecjaxError(
                f"Cannot write {self.path}: {error.strerror}. It keeps its {len(self.results)} results. Make "
                "room, and run the same command again to go on."
            ) from None


def _lock(file: BinaryIO, path: Path) -> None:
    """Lock a file until it is closed, which also happens when the process is killed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that has just ended may have replaced or removed the file since it was opened.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError as error:
        raise InputError(f"Cannot lock {path}: {error.strerror}. Put it on another file system.") from None
    raise InputError(f"Another run is writing {path}. Wait for it to end, or give another --output-file.")


def _parse(text: bytes) -> dict[str, Any] | None:
    """Parse a line of an output, or return None if it is not a result of this format."""
    try:
        result = pydantic_core.from_json(text)
    except ValueError:
        return None
    is_ours = isinstance(result, dict) and str(result.get("id")).startswith(_ID) and "error" in result
    return result if is_ours else None
