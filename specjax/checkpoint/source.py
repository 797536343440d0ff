"""Finding a checkpoint in a folder or on the Hub, reading its JSON files and listing its tensors."""

from __future__ import annotations

import functools
import glob
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub
from huggingface_hub.utils import disable_progress_bars

from specjax.checkpoint.converted import MANIFEST, WEIGHTS, Manifest, list_converted
from specjax.checkpoint.declared import Declared, Packing
from specjax.checkpoint.dummy import dummy_tensors
from specjax.checkpoint.layouts import in_plain_layout, is_text, plain_name
from specjax.checkpoint.overrides import apply_overrides, changes_made_by, rope_overrides, warn_of_misplaced
from specjax.checkpoint.pickled import list_pickled
from specjax.checkpoint.placeholders import tensor_shapes
from specjax.checkpoint.quantised import join_scales
from specjax.checkpoint.tensors import Tensors, list_tensors
from specjax.config.base import CALIBRATED
from specjax.errors import CheckpointError, InputError

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "tiktoken.model", "merges.txt"]
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLED, _ADAPTER = "pytorch_model.bin", "adapter_config.json"
# The files in which Model Optimizer, AutoGPTQ and AutoAWQ describe a quantisation.
QUANT_CONFIGS = _MODELOPT, _GPTQ, _AWQ = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
_NO_GGUF = "specjax does not read that format. Give the model's safetensors release."


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())  # Given bytes, json handles a byte order mark and UTF-16.
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Repair it, or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
    return content


def _download(name: str, revision: str | None, patterns: list[str], ignored: str | None = None) -> Path:
    """Download the files of a Hub model that match `patterns`, and return the folder that holds them."""
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
        )
    except hub.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from error
    except hub.RevisionNotFoundError as error:
        raise CheckpointError(
            f"{name} has no revision {revision!r}. Give a branch, tag or commit."
        ) from error
    except (hub.RepositoryNotFoundError, hub.HFValidationError) as error:
        raise CheckpointError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. Check the spelling; for a "
            "private model, run `hf auth login`."
        ) from error
    except Exception as error:  # The Hub's client lets the errors of its HTTP library through.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"{name!r} is not a folder, and downloading it from the Hugging Face Hub failed: {reason} "
            "Check the name, your connection and your access to it."
        ) from error
    return Path(folder)


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, in a local folder or on the Hub.

    Opening a Hub model downloads only its small files. The weights are downloaded when their tensors are
    first listed, so that other mistakes show before that long wait.
    """

    name: str
    folder: Path
    remote: bool  # Whether `name` is a Hub id, so that `folder` may still lack some files.
    revision: str | None = None
    dummy: bool = False  # Whether random weights stand in for the checkpoint's own.
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Changes to its config.json.

    @classmethod
    def open(cls, name: str, revision: str | None = None, dummy: bool = False) -> Checkpoint:
        """Open a folder or a Hub id."""
        path = Path(name).expanduser()
        if name and path.is_dir():
            return cls(name, path.absolute(), remote=False, dummy=dummy)
        if name.lower().endswith(".gguf"):
            raise CheckpointError(f"{name} is a GGUF file. {_NO_GGUF}")
        if path.is_file():
            raise CheckpointError(
                f"{name} is a file. Give the folder that holds config.json and the safetensors."
            )
        if name.startswith(("/", ".", "~")):
            raise CheckpointError(f"The folder {name} does not exist. Check the path.")
        with disable_progress_bars():  # Only the weights take long enough to need one.
            folder = _download(name, revision, _SMALL_FILES, "*/*")
        return cls(name, folder, remote=True, revision=revision, dummy=dummy)

    def with_overrides(self, overrides: Mapping[str, Any] | Callable[[Any], Any] | None) -> Checkpoint:
        """The same files, with a config that the setting `hf_overrides` has changed."""
        if not overrides:
            return self
        changes = changes_made_by(overrides, self.config) if callable(overrides) else overrides
        if not isinstance(changes.get("text_config") or {}, Mapping):
            raise InputError("text_config in hf_overrides must be an object.", "hf_overrides")
        warn_of_misplaced(self.config, changes)
        return replace(self, overrides=changes)

    def with_rope_of(self, target: Checkpoint) -> Checkpoint:
        """The same files, as a drafter's that follows the overrides of its target's RoPE."""
        return (
            replace(self, overrides=rope_overrides(self.config, target.overrides))
            if target.overrides
            else self
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        self._refuse_adapter()
        if not (self.folder / "config.json").exists():
            if any(self.folder.glob("*.gguf")) or "gguf" in self.name.lower().rpartition("/")[2]:
                raise CheckpointError(f"{self.name} has GGUF files and no config.json. {_NO_GGUF}")
            if (self.folder / "params.json").exists():
                raise CheckpointError(
                    f"{self.name} has params.json and no config.json, and specjax does not read Mistral's or "
                    "Meta's own format. Give the model's config.json and model*.safetensors, which Mistral's "
                    "repositories usually have too."
                )
            raise CheckpointError(f"{self.name} has no config.json. Give a model in Hugging Face's format.")
        return apply_overrides(read_json(self.folder / "config.json"), self.overrides)

    def _refuse_adapter(self) -> None:
        """Refuse the folder of a PEFT adapter, unless it also holds a whole model."""
        if not (self.folder / _ADAPTER).exists():
            return
        has_model = any((self.folder / name).exists() for name in (_INDEX, _SINGLE, MANIFEST))
        # A Hub model's single file of weights has not been downloaded yet, so it may still turn up.
        if (self.folder / "config.json").exists() and (has_model or self.remote):
            return
        raise self._adapter_error()

    def _adapter_error(self) -> CheckpointError:
        base = read_json(self.folder / _ADAPTER).get("base_model_name_or_path") or "its base model"
        return CheckpointError(
            f"{self.name} is a LoRA adapter, not a whole model, and specjax does not apply adapters. Merge "
            f"it into {base} with PEFT's merge_and_unload(), save the result, and give that folder."
        )

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's config, which a multimodal model nests under `text_config`."""
        inner = self.config.get("text_config")
        if not isinstance(inner, dict):
            return self.config
        shared = "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings"
        return inner | {
            key: inner.get(key) or self.config[key] for key in shared if self.config.get(key) is not None
        }

    @cached_property
    def packing(self) -> Packing:
        """A function that gives each tensor's quantised format, without needing the weights."""
        if self.manifest is None:
            return self._declared.packing
        tensors = self._plain(list_converted(self.folder, self.manifest))
        return {name: info.format for name, info in tensors.items()}.get

    def check_quantization(self, quantization: str | None) -> None:
        """Refuse the setting `quantization` if it names a method that only a quantised release can supply."""
        if quantization in CALIBRATED and not self._quantization_config():
            raise InputError(
                f"{self.name} is not quantised, and {quantization} needs a release that is. Give such a "
                "release, or quantise while loading with quantization='int8', 'fp8', 'int4' or 'mxfp4'.",
                "quantization",
            )

    @cached_property
    def _declared(self) -> Declared:
        return Declared(self.name, self._quantization_config())

    def _optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def _quantization_config(self) -> Any:
        """The quantisation settings, from config.json or else from the quantiser's own file."""
        # Early releases of compressed-tensors use the second key.
        settings = self.text_config.get("quantization_config") or self.config.get("compression_config")
        if isinstance(settings, dict) and settings.get("quant_method") == "gptq":
            return self._optional_json(_GPTQ) | settings  # config.json may lack the `checkpoint_format`.
        if settings:
            return settings
        content = self._optional_json(_MODELOPT)
        if isinstance(inner := content.get("quantization", content), dict) and inner.get("quant_algo"):
            return inner
        content = self._optional_json(_GPTQ) or self._optional_json(_AWQ)
        if content.keys() & {"bits", "w_bit"}:
            return {"quant_method": "awq" if "zero_point" in content else "gptq"} | content
        return None

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest, if `specjax convert` wrote this checkpoint."""
        path = self.folder / MANIFEST
        return Manifest.read(path, read_json(path)) if path.exists() else None

    @property
    def has_weights(self) -> bool:
        """Whether the weights are on this machine already."""
        if self.manifest:
            return not self.remote
        found = [(self.folder / name).exists() for name in self._shard_names("")]
        return (all(found) if self.remote else any(found)) or (self.folder / _PICKLED).exists()

    def files(self, patterns: list[str]) -> list[Path]:
        """The files that match these patterns, downloaded if need be. Offline, only local files count."""
        fetches = self.remote and not huggingface_hub.is_offline_mode()
        folder = _download(self.name, self.revision, patterns, "*/*") if fetches else self.folder
        return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})

    def local_files(self) -> list[Path]:
        """The files on this machine that the tensors can depend on: the weights and the JSON files."""
        shards = [self.folder / name for name in self._shard_names(None)]
        paths = [
            *self.folder.glob("*.json"),
            *((self.folder / WEIGHTS).rglob("*") if self.manifest else shards),
        ]
        return sorted(path for path in paths if path.is_file())

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._optional_json("generation_config.json")

    @property
    def dtype(self) -> str:
        """The dtype that "auto" stands for: float16 stays, and everything else runs as bfloat16."""
        stored = self.text_config.get("dtype") or self.text_config.get("torch_dtype")
        return "float16" if stored == "float16" else "bfloat16"

    @property
    def eos_token_ids(self) -> set[int]:
        found = [
            config.get("eos_token_id") for config in (self.config, self.text_config, self.generation_config)
        ]
        ids = [token for entry in found for token in (entry if isinstance(entry, list) else [entry])]
        return {token for token in ids if isinstance(token, int)}

    @cached_property
    def tensors(self) -> Tensors:
        """The language model's tensors, in the plain layout that `layouts.py` describes."""
        return self.tensors_under("")

    def tensors_under(self, prefix: str) -> Tensors:
        """The tensors whose plain names start with `prefix`. Only their shards are downloaded."""
        # The same shards may hold only some of the tensors of another quantised weight.
        stored = {} if self.dummy else self._list(prefix)
        return self._plain(
            {name: info for name, info in stored.items() if plain_name(name).startswith(prefix)}
        )

    def stored_tensors(self) -> Tensors:
        """All the tensors, with the names and shapes that they have in the files."""
        return self._pickled() or self._list(None)

    def tensors_for(self, module: object) -> Tensors:
        """The tensors to load `module` from, which are random for a dummy checkpoint."""
        return dummy_tensors(tensor_shapes(module)) if self.dummy else self.tensors

    def optional_file(self, name: str) -> Path | None:
        """The path of a file, downloaded if need be, or None if the checkpoint lacks it or is a dummy."""
        if self.dummy:
            return None
        folder = self.folder
        if self.remote and not (folder / name).exists():
            folder = _download(self.name, self.revision, [name])
        return folder / name if (folder / name).is_file() else None

    def tensors_of_either_format(self) -> Tensors:
        """The tensors from safetensors, or from pytorch_model.bin, which is all that some drafters have."""
        return self._pickled() or self.tensors

    def _pickled(self) -> Tensors:
        """The tensors in pytorch_model.bin, or none if the checkpoint has its weights in another format."""
        has_better = self.manifest or (self.folder / _INDEX).exists() or self.optional_file(_SINGLE)
        path = None if has_better else self.optional_file(_PICKLED)
        return list_pickled(path) if path else {}

    def _plain(self, stored: Tensors) -> Tensors:
        return in_plain_layout(stored, functools.partial(join_scales, self.name, self._declared.scheme))

    def _list(self, prefix: str | None) -> Tensors:
        if self.manifest is None:
            return list_tensors(self._weight_files(prefix))
        folder = _download(self.name, self.revision, [f"{WEIGHTS}/*"]) if self.remote else self.folder
        return list_converted(folder, self.manifest)

    def _weight_files(self, prefix: str | None) -> list[Path]:
        names = self._shard_names(prefix)
        folder = self.folder
        if self.remote and not all((folder / name).exists() for name in names):
            wanted = self._single_names if names == [_SINGLE] else names
            folder = _download(self.name, self.revision, [glob.escape(name) for name in wanted])
            names = self._shard_names(prefix)
        missing = [name for name in names if not (folder / name).is_file()]
        if missing == [_SINGLE] and (self.folder / _ADAPTER).exists():
            raise self._adapter_error()
        if missing == [_SINGLE]:
            raise CheckpointError(
                f"{self.name} has neither {_SINGLE} nor {_INDEX}. specjax reads only safetensors: download "
                "them, or save the model again with transformers' save_pretrained."
            )
        if missing:
            raise CheckpointError(
                f"{self.name} lacks {', '.join(missing)}, which {_INDEX} lists. Download it again."
            )
        return [folder / name for name in names]

    @property
    def _single_names(self) -> list[str]:
        """The names that a single file of weights may have. AutoGPTQ's own is often changed to the usual."""
        base = self._optional_json(_GPTQ).get("model_file_base_name") or "model"
        return list(dict.fromkeys([_SINGLE, f"{PurePosixPath(str(base)).name}.safetensors"]))

    def _shard_names(self, prefix: str | None) -> list[str]:
        """The files that hold the language model's tensors under `prefix`, or all tensors for None."""
        if not (self.folder / _INDEX).exists():
            return [next((name for name in self._single_names if (self.folder / name).exists()), _SINGLE)]
        shards = read_json(self.folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{self.folder / _INDEX} has no weight_map. Download it again.")
        names = sorted(
            {
                str(file)
                for name, file in shards.items()
                if prefix is None or (is_text(name) and plain_name(name).startswith(prefix))
            }
        )
        for path in map(PurePosixPath, names):
            if path.is_absolute() or ".." in path.parts:
                raise CheckpointError(
                    f"{self.folder / _INDEX} points outside its folder, to {path}. Repair it."
                )
        return names
