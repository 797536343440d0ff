"""A new drafting method or target family is one file and one line, because no other code names one."""

import ast
import inspect
import json
from pathlib import Path

import heads_drafter
import numpy as np
import own_drafters
import pytest
import safetensors.numpy
import safetensors.torch
import served
import tiny
import torch

import specjax
from specjax import CheckpointError, SamplingParams, drafters, models
from specjax.bench.drafts import draft_logits
from specjax.layers.attention import Attention, pages_of
from specjax.layers.decoder import DecoderLayer
from specjax.layers.mlp import GatedMLP
from specjax.models.qwen3_5 import Qwen35

ROOT = Path(__file__).parents[2]
PROMPT, HEADS, ROUNDS = tiny.random_tokens(9), 3, 4
NEW_TOKENS = 1 + ROUNDS * (HEADS + 1)
SIZES = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16}


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(drafters, "METHODS", [*drafters.METHODS, heads_drafter.METHOD])


@pytest.fixture(scope="module")
def text(oracle):
    """The prompt and the target's greedy answer, from transformers."""
    tokens = list(PROMPT)
    for _ in range(NEW_TOKENS):
        tokens.append(int(tiny.logits_of(oracle, tokens)[-1].argmax()))
    return tokens


@pytest.fixture(scope="module")
def heads(target, oracle, text, tmp_path_factory):
    """A drafter that is fitted to `text` exactly, so its drafts are right only if it gets the right taps."""
    states = oracle(torch.tensor([text]), output_hidden_states=True).hidden_states
    taps, final = torch.cat(states[:2], dim=2)[0].numpy(), states[-1][0].numpy()
    rows = np.arange(len(PROMPT) - 1, len(text) - HEADS)
    wanted = np.concatenate([final[rows + 1 + head] for head in range(HEADS)], axis=1)
    maps = np.linalg.lstsq(taps[rows], wanted, rcond=None)[0].T
    folder = tmp_path_factory.mktemp("heads")
    safetensors.numpy.save_file({"maps.weight": np.ascontiguousarray(maps)}, folder / "model.safetensors")
    own = {"architectures": ["HeadsDraftModel"], "layer_ids": [0, 1], "num_heads": HEADS}
    (folder / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | own))
    return folder


def load(target, drafter):
    return specjax.LLM(
        target, speculative_config={"model": drafter, "num_speculative_tokens": HEADS}, **SIZES
    )


def assert_drafts_the_targets_logits(llm, oracle, text):
    anchor = len(PROMPT) + 2
    [logits], _ = draft_logits(llm._loaded, text, [anchor])
    np.testing.assert_allclose(logits, tiny.logits_of(oracle, text)[anchor : anchor + HEADS], atol=2e-3)


def test_a_new_method_is_unknown_until_it_is_registered(target, heads):
    with pytest.raises(CheckpointError, match="HeadsDraftModel"):
        load(target, heads)


def test_a_new_method_is_detected_and_drafts(registered, target, oracle, text, heads, run, one_bucket):
    assert "is a drafter for heads" in run("inspect", heads).out
    llm = load(target, heads)
    assert_drafts_the_targets_logits(llm, oracle, text)
    done = tiny.complete(llm, PROMPT, SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True))
    assert PROMPT + done.token_ids == text
    assert done.stats.num_accepted_tokens == done.stats.num_draft_tokens == ROUNDS * HEADS


def test_a_new_method_is_converted_and_loaded_again(registered, target, oracle, text, heads, run, tmp_path):
    run("convert", heads, tmp_path / "orbax")
    run("convert", tmp_path / "orbax", tmp_path / "speculators", "--to", "speculators", "--target", target)
    config = json.loads((tmp_path / "speculators" / "config.json").read_text())
    assert (config["speculators_model_type"], config["num_heads"]) == ("heads", HEADS)
    for name in ("orbax", "speculators"):
        assert_drafts_the_targets_logits(load(target, tmp_path / name), oracle, text)


def test_a_new_method_is_served(target, heads):
    prelude = (
        f"\nsys.path.insert(0, {str(Path(heads_drafter.__file__).parent)!r})\n"
        "import heads_drafter, specjax.drafters\n"
        "specjax.drafters.METHODS.append(heads_drafter.METHOD)\n"
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    with served.Server(
        target, "--spec-model", heads, "--spec-tokens", HEADS, *flags, prelude=prelude
    ) as server:
        completions = server.until().openai().completions
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "extra_body": {"ignore_eos": True}}
        reply = completions.create(model=str(target), prompt=PROMPT, **options)
        assert reply.usage.completion_tokens == NEW_TOKENS
        served.wait_for(server.is_idle)
        metrics = server.metrics()
    counts = [metrics[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")]
    assert counts == [ROUNDS * HEADS] * 2


class OwnFamily(Qwen35):
    """A family whose MTP layer has names of its own, and is not built like its other layers."""

    def mtp_names(self):
        return models.MtpNames(prefix="extra.", block="block.", fc="mix")

    def mtp_layer(self, scope, claims):
        place = claims.claim(pages_of(scope, self.config))
        attention = Attention(scope / "self_attn", self.config, place, qk_norm=True, gated=True)
        return DecoderLayer(scope, self.config, attention, GatedMLP(scope / "ffn", self.config))


def test_a_new_family_brings_its_own_mtp_layer(monkeypatch, run, tmp_path):
    monkeypatch.setitem(models.FAMILIES, "own", OwnFamily)
    release, expected = own_drafters.with_mtp("qwen3.5", tmp_path / "release")
    folder = tiny.edited(release, tmp_path / "own", model_type="own")
    tensors = safetensors.torch.load_file(release / "model.safetensors")
    for old, new in (
        ("mtp.layers.0.mlp.", "extra.block.ffn."),
        ("mtp.layers.0.", "extra.block."),
        ("mtp.fc.", "extra.mix."),
        ("mtp.", "extra."),
    ):
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    np.testing.assert_allclose(own_drafters.our_logits(folder, method="mtp"), expected, atol=1e-4)
    assert "with an MTP layer" in run("convert", folder, tmp_path / "out", "--dry-run").out


def mentions(path):
    """The string constants of a Python file, and the dotted names that it imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_code_outside_the_drafters_names_a_method():
    """Sentences for users may name methods, and `bench/check` makes up a checkpoint for each to time it."""
    names = {name for method in drafters.METHODS for name in (method.name, *method.aliases)}
    # The lookup's module is left out, because the round applies the lookup beside every method.
    modules = inspect.getmembers(drafters, inspect.ismodule)
    names |= {module.__name__ for _, module in modules if hasattr(module, "METHOD")}
    assert {"dflash", "specjax.drafters.dflash"} <= names
    exempt = ROOT / "specjax" / "drafters", ROOT / "specjax" / "bench" / "check"
    files = [path for package in ("specjax", "convert", "serving") for path in (ROOT / package).rglob("*.py")]
    found = {
        (str(path.relative_to(ROOT)), name)
        for path in files
        if not any(map(path.is_relative_to, exempt))
        for name in names.intersection(mentions(path))
    }
    assert len(files) > 100 and found == set()
