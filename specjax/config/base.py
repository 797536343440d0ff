"""The base class of all settings, and the field types that several of them share."""

from __future__ import annotations

import difflib
import logging
import os
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from specjax.config.vllm_settings import NO_EFFECT, Rule
from specjax.errors import InputError, suggest

log = logging.getLogger("specjax")

# These values of `quantization` name a method that needs calibration, so the checkpoint must already have it.
CALIBRATED = "awq", "gptq"


def _quantization(value: Any) -> Any:
    """Translate vLLM's spellings of a quantisation into specjax's."""
    name = value.lower() if isinstance(value, str) else value
    for method in CALIBRATED:
        if name in (method, f"auto_{method}", f"{method}_marlin"):
            return method
    # These names only repeat what the checkpoint says, or pick a kernel of vLLM's, so they ask for nothing.
    stored = "none", "compressed-tensors", "quark", "gpt_oss_mxfp4", "marlin", "moe_wna16"
    is_stored = name in stored or str(name).startswith("modelopt")
    return None if is_stored else "fp8" if name == "mxfp8" else name


def _dtype(value: Any) -> str:
    """Give the full name of a dtype, from a NumPy, JAX or torch type or from an abbreviation."""
    name = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
    short = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
    return short.get(name, name)


Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_dtype)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
ModelName = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Quantization = Annotated[
    Literal["awq", "gptq", "int8", "fp8", "int4", "mxfp4"] | None, BeforeValidator(_quantization)
]
CacheDtype = Annotated[
    Literal["auto", "bfloat16", "float16", "fp8"],
    BeforeValidator(lambda value: "auto" if value is None else str(value).lower().removesuffix("_e4m3")),
]


def merged(base: Any, update: Any) -> Any:
    """Merge two JSON objects at every depth. Any other `update` replaces `base`."""
    if not (isinstance(base, Mapping) and isinstance(update, Mapping)):
        return update
    return {**base, **{key: merged(base.get(key), value) for key, value in update.items()}}


def explain(error: ValidationError) -> str:
    """Describe the first problem that pydantic found, in one sentence."""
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
    """Turn pydantic's error into an `InputError`, or unwrap the one that a validator raised."""
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
        return cause
    return InputError(explain(error), str(problem["loc"][0]) if problem["loc"] else None)


class Settings(BaseModel):
    """A frozen pydantic model that reports a mistake as one readable `InputError`.

    The docstring below a field is also the help text of that field's command-line flag.
    """

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )

    # vLLM's settings that only tune vLLM's own machinery. Giving one logs a notice.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # vLLM's settings that would change the result, and that specjax lacks. Giving one is an error.
    unsupported: ClassVar[frozenset[str]] = frozenset()
    # The reasons and the harmless values of those settings, where there is more to say than their names.
    rules: ClassVar[Mapping[str, Rule]] = {}

    @classmethod
    def of(cls, /, **values: Any) -> Self:
        """Call the constructor with unchecked values, which a type checker would otherwise refuse."""
        return cls(**values)

    def __init__(self, /, **values: Any) -> None:
        cls = type(self)
        for name in [name for name in values if name not in cls.model_fields]:
            value = values.pop(name)
            if not (rule := cls._rule_for(name)).passes(value, values):
                rule.apply(name)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise as_input_error(error) from None

    @classmethod
    def _rule_for(cls, name: str) -> Rule:
        """Return the rule for a setting that is no field, or raise the error for an unknown name."""
        if name in cls.rules:
            return cls.rules[name]
        if name in cls.unsupported:
            return Rule(True, "specjax does not support {}. Remove that setting.")
        if name in cls.ignored:
            return Rule(False, NO_EFFECT)
        # vLLM's settings are too many to list, so one is offered only for a slip of the pen.
        near = difflib.get_close_matches(name, [*cls.model_fields, *cls.rules], n=1, cutoff=0.85)
        raise InputError(f"Unknown setting {name!r}. {suggest(name, near or cls.model_fields)}")
