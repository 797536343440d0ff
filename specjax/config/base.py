"""What all settings share: they are frozen, and a mistake is one readable `InputError`."""

from __future__ import annotations

import logging
import os
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from specjax.errors import InputError, suggest

log = logging.getLogger("specjax")


def _quantization(value: Any) -> Any:
    name = value.lower() if isinstance(value, str) else value
    # With the last two, vLLM's launch lines only repeat what the checkpoint says.
    return None if name in ("none", "compressed-tensors", "quark") else "fp8" if name == "mxfp8" else name


def _dtype(value: Any) -> str:
    name = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
    return {
        "half": "float16",
        "fp16": "float16",
        "bf16": "bfloat16",
        "float": "float32",
        "fp32": "float32",
    }.get(name, name)


Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_dtype)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
ModelName = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Quantization = Annotated[Literal["int8", "fp8", "int4", "mxfp4"] | None, BeforeValidator(_quantization)]
CacheDtype = Annotated[
    Literal["auto", "bfloat16", "float16", "fp8"],
    BeforeValidator(lambda value: "auto" if value is None else str(value).lower().removesuffix("_e4m3")),
]


def explain(error: ValidationError) -> str:
    """The first problem that pydantic found, as a sentence."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    if problem["type"] == "missing":
        return f"{problem['loc'][0]} is missing."
    reason = message.replace("Input should", "it should").rstrip(".")
    return (
        f"{problem['loc'][0]}={reprlib.repr(problem['input'])} is not valid: {reason[0].lower()}{reason[1:]}."
    )


def as_input_error(error: ValidationError) -> InputError:
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
        return cause
    return InputError(explain(error), str(problem["loc"][0]) if problem["loc"] else None)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

    ignored: ClassVar[frozenset[str]] = frozenset()  # vLLM's settings that mean nothing here.
    unsupported: ClassVar[frozenset[str]] = frozenset()  # Those that would, and that specjax lacks.

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """The constructor, typed for values that are yet to be checked."""
        return cls(**values)

    def __init__(self, /, **values: Any) -> None:
        cls = type(self)
        for name in [name for name in values if name not in cls.model_fields]:
            value = values.pop(name)
            if name not in cls.ignored | cls.unsupported:
                raise InputError(f"Unknown setting {name!r}. {suggest(name, cls.model_fields)}")
            if value is None or value is False or value == "auto":
                continue
            if name in cls.unsupported:
                raise InputError(f"specjax does not support {name}. Remove that setting.", name)
            log.warning("%s has no effect in specjax.", name)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise as_input_error(error) from None
