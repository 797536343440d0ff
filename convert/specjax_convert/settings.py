"""The settings of `specjax convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from specjax.config.base import Dtype, ModelName, Quantization, Settings

Layout = Annotated[
    Literal["specjax", "hf", "speculators", "zlab"],
    BeforeValidator(lambda name: str(name).lower().replace("-", "").replace("huggingface", "hf")),
]


class ConvertConfig(Settings):
    source: ModelName
    out: Annotated[Path, AfterValidator(Path.expanduser)]
    to: Layout = "specjax"
    revision: str | None = None
    dtype: Dtype = "auto"
    quantize: Quantization = None
    target: ModelName | None = None
    force: bool = False
