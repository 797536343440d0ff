"""Tuple fields of a settings object that can be edited in place, as vLLM's lists can.

Programs written for specjax rely on `params.stop` being a tuple, as in `text.endswith(params.stop)`. Scripts
written for vLLM call `params.stop.append(...)`. An `EditableTuple` serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def _edit_with(method: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a method of `list` into one that stores the edited entries in the field."""

    def edit(self: EditableTuple, *args: Any) -> Any:
        entries = list(getattr(self.owner, self.field))
        result = method(entries, *args)
        setattr(self.owner, self.field, tuple(entries))
        return result

    return edit


class EditableTuple(tuple[Any, ...]):
    """The value of `owner.field`. Its list methods change that field, and leave this tuple as it is."""

    owner: Any
    field: str

    append, extend, insert = _edit_with(list.append), _edit_with(list.extend), _edit_with(list.insert)
    remove, pop, clear = _edit_with(list.remove), _edit_with(list.pop), _edit_with(list.clear)

    def __add__(self, other: Iterable[Any]) -> tuple[Any, ...]:
        return (*self, *other) if isinstance(other, list | tuple) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain tuple, without the owner."""
        return tuple, (tuple(self),)


class EditableField:
    """A descriptor for a field of a pydantic model, which reads a stored tuple as an `EditableTuple`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:  # pydantic would take a class attribute for the default of a subclass's field.
            raise AttributeError(self._name)
        if not isinstance(value := vars(owner)[self._name], tuple):
            return value
        entries = EditableTuple(value)
        entries.owner, entries.field = owner, self._name
        return entries

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value
