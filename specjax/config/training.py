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
    """The folder for answers and checkpoints, which runs may share. Default: OUT/work."""
    format: Literal["speculators", "zlab"] = "speculators"
    """The layout to write. zlab is for a DFlash drafter."""
    slim: bool = False
    """Leave out the tensors that are borrowed from the target."""
    revision: str | None = None
    """A branch, tag or commit of the target."""
    seed: Count = 0
    """The seed of the answers, the first weights and the batches."""

    # The answers.
    traffic: Path | None = None
    """A learn_dir, whose captured answers to train on, alone or beside those to --prompts."""
    answers: Positive | None = None
    """How many answers to generate; short files start over. Default: one a prompt."""
    taps: Annotated[list[Count], Field(min_length=1)] | None = None
    """The target layers whose input the drafter reads, such as 2,18,33."""
    quantization: Quantization = None
    """The target's format while it answers."""
    max_tokens: Annotated[int, Field(ge=2)] = 1024
    """The most tokens in an answer."""
    max_model_len: Annotated[int, Field(ge=8)] | None = None
    """The most tokens in a prompt and its answer together. Default: 2048."""
    max_num_seqs: Positive = 48
    """How many answers are generated at once."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    """The temperature of the answers."""
    raw: bool = False
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file, or the template itself, to use in place of the target's chat template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    # The drafter.
    spec_tokens: Annotated[int, Field(ge=1, le=63)] | None = None
    """The N to train for. Default: the method's."""
    draft_vocab_size: Positive | None = None
    """How many of the commonest tokens can be drafted. Default: 32000, and all for DFlash 2 and MTP."""
    drafter_config: dict[str, Any] = Field(default_factory=dict)
    """JSON that changes the drafter's shape, such as {"num_hidden_layers": 2}."""
    init: ModelName | None = None
    """A drafter whose weights to start from, where they fit."""

    # Optimisation.
    steps: Positive = 2000
    """The number of optimiser steps."""
    batch_size: Positive | None = None
    """The rows of packed answers in a step, over all devices. Default: 4, or one for each device."""
    anchors: Positive = 256
    """The number of places to draft from in each row."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimiser."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak rate. Default: 0.012 for muon, 6e-4 for adamw."""
    hard_labels: bool = False
    """Learn the answer's tokens, not the target's distribution."""
    report_every: Positive = 200
    """The number of steps between held-out reports and checkpoints."""

    # Several hosts.
    coordinator: str | None = None
    """HOST:PORT of process 0, to train across hosts."""
    num_processes: Positive = 1
    """How many processes take part."""
    process_id: Count = 0
    """The number of this process, from 0."""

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
