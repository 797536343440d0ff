"""Reading what turns a request into tokens and settings: the tokenizer and the sampling defaults."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.checkpoint.chat_template import read_template
from specjax.config import EngineConfig, SamplingParams
from specjax.config.base import log
from specjax.errors import CheckpointError, InputError

_DEFAULTS = {  # generation_config.json's names, and ours.
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}


def open_tokenizer_files(config: EngineConfig, files: Checkpoint) -> Checkpoint:
    """Return the checkpoint that has the tokenizer, which by default is the model's `files`."""
    if config.tokenizer in (None, config.model) and config.tokenizer_revision is None:
        return files
    return Checkpoint.open(config.tokenizer or config.model, config.tokenizer_revision)


def load_tokenizer(config: EngineConfig, files: Checkpoint) -> Tokenizer | None:
    """Load the tokenizer in `files`, with the chat template that the settings give."""
    if config.skip_tokenizer_init:
        return None
    template = config.chat_template and read_template(config.chat_template)
    tokenizer = Tokenizer.load(files)
    if tokenizer is None and config.tokenizer not in (None, config.model):
        raise CheckpointError(
            f"{files.name} has no tokenizer. Give the folder or Hugging Face id that has tokenizer.json."
        )
    if tokenizer and template:
        tokenizer.use_chat_template(template)
    if tokenizer:
        tokenizer.default_options = config.default_chat_template_kwargs
        # The first call may change the tokenizer's settings, so it is made before threads share it.
        tokenizer.encode("a")
    return tokenizer


def sampling_defaults(config: EngineConfig, files: Checkpoint) -> dict[str, Any]:
    """Return the sampling defaults that `generation_config` selects, with their overrides."""
    if config.generation_config == "vllm":
        return config.sampling_overrides()
    if config.generation_config != "auto":
        folder = Path(config.generation_config).expanduser()
        if not (folder / "generation_config.json").is_file():
            raise InputError(
                "generation_config takes auto, vllm or a folder with a generation_config.json, "
                f"not {folder}.",
                "generation_config",
            )
        files = Checkpoint.open(str(folder))
    return _valid_defaults(files.generation_config, files.name) | config.sampling_overrides()


def _valid_defaults(generation_config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the sampling settings in a generation_config.json, leaving out those that are invalid."""
    defaults = {}
    for theirs, ours in _DEFAULTS.items():
        if (value := generation_config.get(theirs)) is None:
            continue
        try:
            SamplingParams(**{ours: value})
            defaults[ours] = value
        except InputError as error:
            log.warning("Ignoring a default in the generation_config.json of %s: %s", name, error)
    return defaults
