"""Changing a model's config.json as it loads, which is what the setting `hf_overrides` asks for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from specjax.config.base import log, merged

Config = dict[str, Any]

_TEXT, _ROPE = "text_config", "rope_parameters"
_SPECULATORS_LAYERS = "transformer_layer_config"  # The speculators layout nests its layers' config here.
# transformers has renamed these keys, and a config or an override may use either name.
_RENAMED = {"rope_scaling": _ROPE, "torch_dtype": "dtype"}
# A config may give these beside its RoPE settings or among them.
_ROPE_BASICS = "rope_theta", "partial_rotary_factor"


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with the overrides.

    As in vLLM, a key at the top replaces the config's value, and `text_config` is merged at every depth.
    """
    outer = {key: value for key, value in overrides.items() if key != _TEXT}
    nested, inner = overrides.get(_TEXT) or {}, config.get(_TEXT)
    if not isinstance(inner, dict):  # The config of a model that takes only text is its own text_config.
        return _update(_update(config, outer, merge=False), nested, merge=True)
    return _update(config, outer, merge=False) | {_TEXT: _update(inner, nested, merge=True)}


def rope_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return those of a target's `overrides` that also apply to a drafter with this config.

    As in vLLM, they are the RoPE settings, and those in `text_config` reach only a drafter that has one.
    """

    def rope_keys(keys: Mapping[str, Any]) -> Config:
        return {key: value for key, value in keys.items() if _RENAMED.get(key, key) in (_ROPE, *_ROPE_BASICS)}

    outer, nested = rope_keys(overrides), rope_keys(overrides.get(_TEXT) or {})
    if outer and isinstance(layers := config.get(_SPECULATORS_LAYERS), dict):
        return {_SPECULATORS_LAYERS: apply_overrides(layers, outer)}
    return outer | ({_TEXT: nested} if nested and _TEXT in config else {})


def warn_of_misplaced(config: Config, overrides: Mapping[str, Any]) -> None:
    """Log a notice for each key at the top that the language model has only in its `text_config`."""
    if isinstance(inner := config.get(_TEXT), dict):
        hidden = _with_current_names(inner).keys() - _with_current_names(config).keys() - {"dtype"}
        for key in overrides:
            if _RENAMED.get(key, key) in hidden and key not in ("quantization_config", "tie_word_embeddings"):
                log.warning("%s in hf_overrides has no effect on this model. Put it in text_config.", key)


def changes_made_by(function: Callable[[Any], Any], config: Config) -> Config:
    """Call a function that edits a transformers config, and return its edits as overrides."""
    built = _as_transformers_config(copy.deepcopy(config))
    before = built.to_dict()
    after = (function(built) or built).to_dict()
    changes = {key: after.get(key) for key in before | after if after.get(key) != before.get(key)}
    if isinstance(changes.get(_TEXT), dict):
        changes[_TEXT] = _difference(before.get(_TEXT) or {}, after[_TEXT])
    return changes


def _as_transformers_config(config: Config) -> Any:
    import transformers

    if (kind := str(config.get("model_type"))) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind].from_dict(config)
    built = transformers.PreTrainedConfig()  # The family's own class is checkpoint code, which is never run.
    for key, value in _with_current_names(config).items():
        is_nested = key == _TEXT and isinstance(value, dict)
        setattr(built, key, _as_transformers_config(value) if is_nested else value)
    return built


def _difference(before: Config, after: Config) -> Config:
    """The object that turns `before` into `after` when it is merged. A key that was removed becomes null."""
    changes = {}
    for key in before | after:
        if (old := before.get(key)) != (new := after.get(key)):
            changes[key] = _difference(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
    return changes


def _update(config: Config, overrides: Mapping[str, Any], merge: bool) -> Config:
    """Apply overrides at one level of a config, whichever names the two use for the same setting."""
    if not overrides:
        return config
    old, changes = _with_current_names(config), _with_current_names(overrides)
    result = merged(old, changes) if merge else old | changes
    rope, old_rope = result.get(_ROPE) or {}, old.get(_ROPE) or {}
    if isinstance(rope, Mapping) and isinstance(old_rope, Mapping) and (rope or old_rope):
        # New RoPE settings keep the model's base frequency and rotated part, unless the overrides give those.
        kept = {key: old_rope[key] for key in _ROPE_BASICS if key in old_rope}
        beside = {key: changes[key] for key in kept if key in changes}
        result[_ROPE] = kept | {key: value for key, value in rope.items() if value is not None} | beside
    return result


def _with_current_names(keys: Mapping[str, Any]) -> Config:
    """Give each setting the name that transformers has for it today."""
    result = {key: value for key, value in keys.items() if key not in _RENAMED}
    if "torch_dtype" in keys:
        result["dtype"] = keys.get("dtype") or keys["torch_dtype"]
    newer, older = (_with_rope_type(keys.get(key)) for key in (_ROPE, "rope_scaling"))
    if _ROPE in keys or "rope_scaling" in keys:
        result[_ROPE] = merged(newer, older) if older else newer
    return result


def _with_rope_type(rope: Any) -> Any:
    """Rename `type` to `rope_type` in a config's RoPE settings."""
    if not isinstance(rope, Mapping) or "type" not in rope:
        return rope
    return {"rope_type": rope["type"]} | {key: value for key, value in rope.items() if key != "type"}
