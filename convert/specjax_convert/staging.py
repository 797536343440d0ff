"""Staging a conversion. The result grows in a hidden folder beside OUT, and is renamed when complete."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specjax.errors import InputError


def check_place(source: Path, out: Path, force: bool) -> None:
    """Refuse an OUT that overlaps the source, or where writing would destroy something.

    With `force`, a checkpoint at OUT may be replaced, but nothing else.
    """
    source, place = source.resolve(), out.resolve()
    if place in (source, *source.parents) or source in place.parents:
        raise InputError(f"OUT ({out}) is SOURCE, lies within it or holds it. Choose another folder.")
    if not place.exists() or (place.is_dir() and not any(place.iterdir())):
        return
    if not (place / "config.json").is_file() or place in (Path.cwd(), *Path.cwd().parents):
        raise InputError(
            f"Writing to {out} would overwrite what is there, and that is no checkpoint or is in use. "
            "Choose another folder."
        )
    if not force:
        raise InputError(
            f"Writing to {out} would overwrite the checkpoint there. Choose another folder, or add --force."
        )


def _sync(folder: Path) -> None:
    """Flush a file, or a folder with everything in it, to the disk."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Stage:
    """The folder in which a result grows, and notes on which of its pieces are complete.

    Work that an earlier run with the same `fingerprint` left is kept, and any other work is deleted.
    """

    def __init__(self, root: Path, fingerprint: str) -> None:
        self.folder, self.notes = root / fingerprint, root / f"{fingerprint}.notes"
        # Notes outlive their folder if a run is killed just after it has moved its result into place.
        kept = {self.folder, self.notes} if self.folder.exists() else set()
        for other in set(root.iterdir()) - kept:
            shutil.rmtree(other)
        self.folder.mkdir(exist_ok=True)
        self.notes.mkdir(exist_ok=True)

    def check_space(self, needed: int) -> None:
        written = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        if needed - written > (free := shutil.disk_usage(self.folder).free):
            raise InputError(
                f"The result needs {(needed - written) / 1e9:.2f} GB more, but the disk of "
                f"{self.folder.parents[1]} has {free / 1e9:.2f} GB free. Make room, or choose another OUT."
            )

    def note(self, name: str) -> str | None:
        """The text that was recorded for the piece `name`, or None if that piece is not complete."""
        return (self.notes / name).read_text() if (self.notes / name).exists() else None

    def record(self, name: str, written: Path, text: str = "") -> None:
        """Flush `written` to the disk, and then note that the piece `name` is complete."""
        _sync(written)
        (draft := self.notes / f"{name}.partial").write_text(text)
        _sync(draft)
        draft.replace(self.notes / name)


@contextmanager
def staging(out: Path, fingerprint: str) -> Iterator[Stage]:
    """Lock and yield the stage for `out`, and move its folder into place if the block succeeds."""
    out = out.resolve()
    root, lock = out.with_name(f".{out.name}.partial"), None
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another conversion is writing {out}. Wait for it, or choose another folder."
            ) from None
        yield (stage := Stage(root, fingerprint))
        _sync(stage.folder)
        if out.exists():
            out.rename(root / "replaced")
        stage.folder.rename(out)
        shutil.rmtree(root)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error}. Check the folder and the free space; the same command resumes."
        ) from error
    finally:
        if lock is not None:
            os.close(lock)


def discard(out: Path) -> None:
    """Remove what was staged for `out`."""
    shutil.rmtree(out.resolve().with_name(f".{out.resolve().name}.partial"), ignore_errors=True)
