"""The settings of `specjax train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from specjax.config.base import ModelName, Positive, Quantization, Settings

Count = Annotated[int, Field(ge=0, lt=2**31)]


class TrainingConfig(Settings):
    """The settings of one training run. None leaves a choice to the method's recipe or to the data."""

    model: ModelName
    method: str
    out: Path
    work: Path | None = None
    format: Literal["speculators", "zlab"] = "speculators"
    slim: bool = False
    revision: str | None = None
    seed: Count = 0

    # The answers.
    answers: Positive | None = None
    taps: Annotated[list[Count], Field(min_length=1)] | None = None
    quantization: Quantization = None
    max_tokens: Annotated[int, Field(ge=2)] = 1024
    max_model_len: Annotated[int, Field(ge=8)] | None = None
    max_num_seqs: Positive = 48
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    raw: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    # The drafter.
    spec_tokens: Annotated[int, Field(ge=1, le=63)] | None = None
    draft_vocab_size: Positive | None = None
    drafter_config: dict[str, Any] = Field(default_factory=dict)
    init: ModelName | None = None

    # Optimisation.
    steps: Positive = 2000
    batch_size: Positive | None = None
    anchors: Positive = 256
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    hard_labels: bool = False
    report_every: Positive = 200

    # Several hosts.
    coordinator: str | None = None
    num_processes: Positive = 1
    process_id: Count = 0

    @property
    def work_folder(self) -> Path:
        return (self.work or self.out / "work").expanduser().resolve()

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if (self.coordinator is None) != (self.num_processes == 1):
            raise ValueError("Give coordinator (HOST:PORT of process 0) together with num_processes above 1.")
        if self.process_id >= self.num_processes:
            raise ValueError(
                f"process_id={self.process_id} must be below num_processes={self.num_processes}."
            )
        return self
