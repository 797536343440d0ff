"""The settings of structured outputs, which constrain a reply to a schema, regex, choice or grammar."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from specjax.errors import InputError, suggest

FIELD = "structured_outputs"
KINDS = ("json", "regex", "choice", "grammar", "json_object")
_MAX_CHOICES = 16384
# Each field's accepted types, and the words that describe them in an error.
_TYPES: dict[str, tuple[Any, str]] = {
    "json": (str | Mapping, "a JSON schema, as a dict, as text or as a pydantic class"),
    "choice": (Sequence, "a list of strings"),
    **dict.fromkeys(("regex", "grammar", "whitespace_pattern"), (str, "text")),
    **dict.fromkeys(
        ("json_object", "disable_any_whitespace", "disable_additional_properties"), (bool, "true or false")
    ),
}

# The fields by which older releases of vLLM took a constraint, and the field that has replaced each.
GUIDED_FIELDS = {f"guided_{name}": name for name in (*KINDS, "whitespace_pattern")}


def guided_field_error(name: str) -> InputError:
    """Return the error for one of `GUIDED_FIELDS`, which says what to write instead."""
    return InputError(
        f'{name} has been replaced by {FIELD}, as in vLLM. Give "{FIELD}": {{"{GUIDED_FIELDS[name]}": ...}}.',
        name,
    )


@dataclasses.dataclass(frozen=True)
class StructuredOutputsParams:
    """A constraint that a reply must match.

    Exactly one of `json`, `regex`, `choice`, `grammar` and `json_object` must be given. `docs/tools.md`
    describes each field.
    """

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: dataclasses.InitVar[Any] = None  # vLLM has this field. Only None is accepted.

    def __post_init__(self, structural_tag: Any) -> None:
        if structural_tag is not None:
            raise InputError(
                f"specjax does not support {FIELD}.structural_tag. Use a grammar, or tools.", FIELD
            )
        if isinstance(self.json, type) and issubclass(self.json, BaseModel):
            object.__setattr__(self, "json", self.json.model_json_schema())
        for name, (kind, description) in _TYPES.items():
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise InputError(f"{FIELD}.{name} must be {description}, not {value!r:.60}.", FIELD)
        given = [name for name in KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise InputError(f"{FIELD} takes exactly one of {', '.join(KINDS)}, but has {found}.", FIELD)
        if self.choice is not None:
            fits = not isinstance(self.choice, str) and 0 < len(self.choice) <= _MAX_CHOICES
            if not fits or not all(isinstance(option, str) for option in self.choice):
                raise InputError(f"{FIELD}.choice must be a list of 1 to {_MAX_CHOICES} strings.", FIELD)
            object.__setattr__(self, "choice", list(self.choice))
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise InputError(f"{FIELD} has disable_any_whitespace and whitespace_pattern. Remove one.", FIELD)

    @classmethod
    def parse(cls, value: Any) -> StructuredOutputsParams | None:
        """Take an instance or a mapping of its fields. Return None if the value sets no field."""
        if value is None or isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise InputError(f'{FIELD} looks like {{"regex": "[0-9]+"}}, not {value!r:.60}.', FIELD)
        given = {name: item for name, item in value.items() if item is not None}
        for name in given.keys() - _TYPES.keys() - {"structural_tag"}:
            raise InputError(f"{FIELD} has no field {name!r:.60}. {suggest(str(name)[:60], _TYPES)}", FIELD)
        return cls(**given) if given else None
