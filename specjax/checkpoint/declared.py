"""Reading a checkpoint's `quantization_config`, in the dialect of the tool that wrote it.

The config serves to refuse an unreadable checkpoint, and to plan memory, before the weights are downloaded.
The tensors in the files have the last word on each matrix's format (see `quantised.py`), and the config only
adds what they cannot say.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.checkpoint.layouts import plain_name
from specjax.errors import CheckpointError
from specjax_kernels import BLOCK, Format

Packing = Callable[[str], Format | None]  # Gives a tensor's quantised format from its name, or None.

ADVICE = (
    "Use an AWQ, GPTQ, FP8, int8, int4, NVFP4, MXFP8 or MXFP4 release, "
    "or the unquantised release with quantization='int8'."
)
_IGNORE_KEYS = "ignore", "exclude", "ignored_layers", "modules_to_not_convert", "exclude_modules"
_VOCABULARY = "embed_tokens", "embed_tokens_per_layer", "lm_head"
_EXPERT = re.compile(r"experts\.\d+")


class Scheme(NamedTuple):
    """How the config says that a module's weight is quantised."""

    format: Format
    group: int = 0  # The inputs that share a scale, or 0 if a whole row does or the config is silent.
    zero_offset: int | None = None  # In GPTQ and AWQ, what must be added to each stored zero point.
    is_expected: bool = True  # False if the config leaves the module out, and the rest is its usual scheme.


Schemes = Callable[[str], Scheme | None]  # Gives the scheme of a module, by its name in the plain layout.


class _UnreadableError(Exception):
    """Its message names a quantisation that specjax lacks."""


def unsigned_format(bits: int, group: int) -> Format:
    """The format for integers with zero points, in groups of `group` inputs, or of a whole row for 0."""
    if bits == 4:
        return "uint4" if group % 128 else "uint4_g128"
    return "uint8" if group % 128 else "uint8_g128"


def _spellings(module: str) -> tuple[str, ...]:
    """The names that a module may have in the checkpoint, for matching regular expressions."""
    nested = f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
    return module, *nested, nested[0].replace(".mlp.experts.", ".block_sparse_moe.experts.")


def _matcher(entries: Any) -> Callable[[str], bool]:
    """Whether a module is among `entries`, which are parts of names, wildcards and `re:` expressions."""
    entries = [str(entry) for entry in entries or ()]
    patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    patterns += [re.compile(fnmatch.translate(plain_name(entry))) for entry in entries if "*" in entry]
    names = {plain_name(entry).strip(".") for entry in entries}

    def matches(module: str) -> bool:
        words = module.split(".")
        runs = {".".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
        return bool(runs & names) or any(p.match(name) for p in patterns for name in _spellings(module))

    return matches


def _is_vocabulary(module: str) -> bool:
    return module.rpartition(".")[2] in _VOCABULARY


def _in_layers(scheme: Scheme) -> Schemes:
    return lambda module: scheme._replace(is_expected=not _is_vocabulary(module))


def _integer_scheme(
    method: str, widths: tuple[int, ...], zero_offset: int, settings: dict[str, Any]
) -> Scheme:
    """The scheme of AWQ or GPTQ. The second name of each key is that of AWQ's early releases."""
    bits = int(settings.get("bits") or settings.get("w_bit") or 0)
    group = max(int(settings.get("group_size", settings.get("q_group_size", 128))), 0)
    if bits not in widths:
        raise _UnreadableError(f"{method} of {bits or 'an unstated number of'} bits")
    if group % BLOCK:
        raise _UnreadableError(f"{method} in groups of {group}")
    if not str(packed_as := settings.get("pack_dtype") or "int32").endswith("int32"):
        raise _UnreadableError(f"{method} packed as {packed_as}")
    return Scheme(unsigned_format(bits, group), group, zero_offset)


def _awq(settings: dict[str, Any]) -> Schemes:
    layouts = {str(settings.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format")}
    for layout in ["llm-awq"] if settings.get("backend") == "llm-awq" else layouts - {"gemm"}:
        raise _UnreadableError(f"awq in the {layout} layout instead of gemm")
    return _with_gptq_rules(settings, functools.partial(_integer_scheme, "awq", (4,), 0))


def _gptq(settings: dict[str, Any]) -> Schemes:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2"):
        raise _UnreadableError(f"gptq in the {layout} layout")
    offset = int(layout == "gptq")  # The first version stores each zero point minus 1.
    return _with_gptq_rules(settings, functools.partial(_integer_scheme, "gptq", (4, 8), offset))


def _with_gptq_rules(settings: dict[str, Any], scheme_of: Callable[[dict[str, Any]], Scheme]) -> Schemes:
    """Apply the keys with which GPTQModel and Optimum choose modules. The first `dynamic` match counts."""
    usual, rules = scheme_of(settings), []
    left_out = usual._replace(is_expected=False)
    for rule, changes in (settings.get("dynamic") or {}).items():
        own = left_out if rule.startswith("-:") else scheme_of(settings | (changes or {}))
        rules.append((re.compile(re.sub("^[+-]:", "", rule)), own))
    listed = settings.get("modules_in_block_to_quantize") or ()
    names = [name for entry in listed for name in (entry if isinstance(entry, list) else [entry])]
    is_listed = _matcher(names)

    def of_module(module: str) -> Scheme:
        if module == "lm_head":
            return usual if settings.get("lm_head") else left_out
        if _is_vocabulary(module) or (names and not is_listed(module)):
            return left_out
        return next((own for rule, own in rules if any(map(rule.match, _spellings(module)))), usual)

    return of_module


def _compressed_scheme(weights: dict[str, Any], layout: str | None) -> Scheme:
    kind, group = f"{weights['type']}{weights['num_bits']}", max(weights.get("group_size") or 0, 0)
    symmetric = weights.get("symmetric", True)
    if layout in ("marlin-24", "lut-b"):
        raise _UnreadableError(f"compressed-tensors in the {layout} layout")
    if kind == "int4" and layout in ("int-quantized", "naive-quantized"):
        kind = "int8"  # These layouts give each code a byte.
    if (kind, group, symmetric) == ("float4", 16, True):
        return Scheme("nvfp4", group)
    known: dict[tuple[str, bool], Format] = {
        ("int4", True): "int4",
        ("int4", False): unsigned_format(4, group),
        ("int8", True): unsigned_format(8, group) if group else "int8_channel",
        ("int8", False): unsigned_format(8, group),
        ("float8", True): "fp8" if group == BLOCK else "fp8_scaled",
        ("float4", True): "mxfp4",
    }
    if group % BLOCK or (kind, symmetric) not in known:
        grouping = f" in groups of {group}" if group else ""
        raise _UnreadableError(f"compressed-tensors {'' if symmetric else 'asymmetric '}{kind}{grouping}")
    return Scheme(known[kind, symmetric], group)


def _compressed_tensors(settings: dict[str, Any]) -> Schemes:
    """A group that names a module takes precedence over one that names a class, such as `Linear`."""
    named, by_class = [], []
    for group in (settings["config_groups"] or {}).values():
        if group.get("weights"):
            scheme = _compressed_scheme(group["weights"], group.get("format") or settings.get("format"))
            targets = group.get("targets") or ["Linear"]
            named.append((_matcher(targets), scheme))
            by_class += [scheme for target in targets if target[0].isupper() and target != "Embedding"]
    rest = _in_layers(by_class[0]) if by_class else lambda module: None
    return lambda module: next((scheme for matches, scheme in named if matches(module)), rest(module))


def _modelopt_scheme(settings: dict[str, Any]) -> Scheme:
    kind, group = str(settings["quant_algo"]).upper(), settings.get("group_size") or 0
    if kind in ("NVFP4", "W4A16_NVFP4"):
        if group not in (0, 16):
            raise _UnreadableError(f"Model Optimizer's {kind} in groups of {group}")
        return Scheme("nvfp4", 16)
    known: dict[str, Format] = {"FP8": "fp8_scaled", "MXFP8": "fp8"}
    if (format := known.get(kind.partition("_")[0])) is None:
        raise _UnreadableError(f"Model Optimizer's {kind}")
    return Scheme(format)


def _modelopt(settings: dict[str, Any]) -> Schemes:
    settings = settings.get("quantization", settings)
    if str(settings["quant_algo"]).upper() != "MIXED_PRECISION":
        return _in_layers(_modelopt_scheme(settings))
    layers = {plain_name(name): _modelopt_scheme(own) for name, own in settings["quantized_layers"].items()}
    # One entry may stand for all the experts of a layer.
    return lambda module: layers.get(module) or layers.get(module.partition(".experts.")[0] + ".experts")


def _mxfp8(settings: dict[str, Any]) -> Schemes:
    """The experts may have an algorithm of their own."""
    experts = _modelopt_scheme(settings | {"quant_algo": settings.get("moe_quant_algo") or "MXFP8"})
    rest = _in_layers(Scheme("fp8"))
    return lambda module: experts if ".experts." in module else rest(module)


def _quark(settings: dict[str, Any]) -> Schemes:
    kind = settings["global_quant_config"]["weight"]["dtype"]
    if kind not in ("fp4", "fp8_e4m3"):
        raise _UnreadableError(f"Quark's {kind}")
    return _in_layers(Scheme("mxfp4" if kind == "fp4" else "fp8_scaled"))


_METHODS: dict[str, Callable[[dict[str, Any]], Schemes]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda settings: _in_layers(Scheme("fp8_scaled")),
    "gptq": _gptq,
    "modelopt": _modelopt,
    # This is gpt-oss's method, which quantises only the experts, whatever it lists.
    "mxfp4": lambda settings: lambda module: Scheme("mxfp4") if ".experts." in module else None,
    "mxfp8": _mxfp8,
    "quark": _quark,
}


def _schemes(settings: dict[str, Any]) -> Schemes:
    method, sparsity = str(settings.get("quant_method")).lower(), settings.get("sparsity_config")
    if settings.get("transform_config") or (sparsity and sparsity.get("format") != "dense"):
        raise _UnreadableError(f"{method} with transforms or sparsity")
    if method.startswith("modelopt") or ("quant_algo" in settings and method != "compressed-tensors"):
        method = "modelopt"
    if method not in _METHODS:
        raise _UnreadableError(method)
    return _METHODS[method](settings)


class Declared:
    """What `settings`, the `quantization_config` of the checkpoint `name`, says about each of its weights."""

    def __init__(self, name: str, settings: Any) -> None:
        try:
            self._schemes: Schemes = functools.cache(_schemes(settings) if settings else lambda module: None)
            levels = (settings, settings.get("quantization") or {}) if settings else ()
            entries = [entry for level in levels for key in _IGNORE_KEYS for entry in level.get(key) or ()]
            self._is_ignored = functools.cache(_matcher(entries))
        except _UnreadableError as error:
            raise CheckpointError(
                f"{name} is quantised with {error}, which specjax cannot read. {ADVICE}"
            ) from None
        except (TypeError, ValueError, LookupError, AttributeError, re.error) as error:
            raise CheckpointError(
                f"The quantization_config of {name} is malformed ({error!r}). {ADVICE}"
            ) from None

    def scheme(self, module: str) -> Scheme | None:
        """The scheme of a module that is known to be quantised. All experts have the first one's."""
        return self._schemes(_EXPERT.sub("experts.0", module))

    def packing(self, tensor: str) -> Format | None:
        """Predict a tensor's format."""
        module = _EXPERT.sub("experts.0", tensor).removesuffix(".weight")
        scheme = self._schemes(module)
        return scheme.format if scheme and scheme.is_expected and not self._is_ignored(module) else None
