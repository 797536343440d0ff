"""Checkpoints and devices that will not do: each is one clear error."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import specjax
from specjax import CheckpointError, DeviceError, InputError
from specjax_kernels import Backend, cpu

NORM = "model.norm.weight"


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def refused(model, message, error=CheckpointError, **settings):
    with pytest.raises(error, match=re.escape(message)) as caught:
        specjax.LLM(model, **settings)
    return str(caught.value)


def test_a_missing_folder_or_file(folder):
    refused(folder / "absent", "does not exist")
    refused(folder / "config.json", "is a file")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "reads only safetensors")
    (folder / "config.json").write_text('{"model_type": ')
    refused(folder, "config.json: Expecting value")
    (folder / "config.json").unlink()
    refused(folder, "has no config.json")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (huggingface_hub.errors.GatedRepoError, "is gated. Accept its licence"),
        (huggingface_hub.errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (huggingface_hub.errors.RevisionNotFoundError, "has no revision"),
        (huggingface_hub.errors.HfHubHTTPError, "downloading it from the Hugging Face Hub failed: 503"),
    ],
)
def test_the_hub_says_no(monkeypatch, error, message):
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", mock.Mock(side_effect=error("503", response=mock.Mock()))
    )
    refused("org/name", message)


def test_damaged_weights(folder):
    file = folder / "model.safetensors"
    whole = file.read_bytes()
    for size in (len(whole) - 1, 100, 0):
        file.write_bytes(whole[:size])
        refused(folder, "model.safetensors is truncated or damaged")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(folder, "git lfs pull")


def test_a_bad_index(tmp_path):
    folder = tiny.save_model(tmp_path / "model", shard_size="100KB")
    index = "model.safetensors.index.json"
    refused(
        tiny.edited(folder, tmp_path / "other", index, weight_map={"x": "../x"}), "points outside its folder"
    )
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    refused(folder, f"lacks {shard.name}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks tensors that its config calls for: {NORM}"),
        ({"model.extra": np.ones(2)}, "has tensors that its config does not use: model.extra"),
        ({NORM: np.ones(65, np.float32)}, "has shape (65,); its config gives (64,)"),
        ({NORM: np.ones(64, np.int8)}, "is I8"),
    ],
)
def test_tensors_that_do_not_match_the_config(folder, changes, message):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: array for name, array in tensors.items() if array is not None}, folder / "model.safetensors"
    )
    refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "types: llama, qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not implemented"),
        ({"use_sliding_window": True}, "use_sliding_window=True is not implemented"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not valid"),
        ({"quantization_config": {"quant_method": "awq"}}, "unquantised release"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_key_value_heads": 3}, "KV heads must divide the heads"),
    ],
)
def test_a_config_that_needs_other_math(target, tmp_path, changes, message):
    refused(tiny.edited(target, tmp_path, **changes), message)


def test_a_checkpoints_code_is_never_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}
    tiny.edited(folder, tmp_path / "first", auto_map=auto_map)
    model = tiny.edited(tmp_path / "first", tmp_path / "second", "tokenizer_config.json", auto_map=auto_map)
    assert specjax.LLM(model, trust_remote_code=True)._loaded.tokenizer.encode("a")
    assert not (tmp_path / "ran").exists()


def test_a_drafter_with_another_vocabulary(target, tmp_path):
    drafter = {"model": tiny.edited(target, tmp_path, vocab_size=3000)}
    (tmp_path / "tokenizer.json").unlink()
    refused(target, "has vocab_size 3000, but the target has 260", InputError, speculative_config=drafter)


def test_a_model_that_will_not_fit_is_refused_from_its_config_alone(target, tmp_path):
    folder = tiny.edited(target, tmp_path, hidden_size=2**17, intermediate_size=2**21)
    (folder / "model.safetensors").unlink()
    message = refused(folder, "target weights 3072.3 GiB", DeviceError, speculative_config={"model": target})
    assert all(
        part in message for part in ("is available", "drafter weights", "KV cache for 128 tokens", "int8")
    )


def test_a_context_that_was_not_asked_for_shrinks_to_fit(target, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Backend, "memory_budget", lambda *_: 200 << 20)
    folder = tiny.edited(target, tmp_path, max_position_embeddings=10**6)
    assert 10**5 < specjax.LLM(folder, max_num_seqs=16)._loaded.layout.max_len < 10**6
    assert "not the model's 1000000" in caplog.text
    refused(folder, "KV cache for 1000000 tokens", DeviceError, max_model_len=10**6)


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has ROCm")  # noqa: PTH110
def test_rocm_asked_for_but_absent(target):
    command = [sys.executable, "-m", "specjax", "generate", target, "Hi"]
    result = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "rocm"}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "found no ROCm device" in result.stderr and "[rocm]" in result.stderr


def test_without_the_compiled_kernels_it_runs_and_says_what_that_costs(target, monkeypatch, caplog):
    monkeypatch.setattr(cpu.library, "_open", mock.Mock(side_effect=cpu.library.NotBuilt("no compiler")))
    llm = specjax.LLM(target)
    if llm._loaded.layout.ops.on_host:
        assert "times slower" in caplog.text and "g++" in caplog.text
    assert len(tiny.complete(llm, [5], specjax.SamplingParams(ignore_eos=True)).token_ids) == 16


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the Hub model a/b. Asking for any of its large files fails the test."""

    def download(name, allow_patterns, **_):
        assert "*.json" in allow_patterns, allow_patterns
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path


def assert_refused_everywhere(run, target, message):
    """Check the Hub model a/b as a target and as a drafter."""
    refused("a/b", message)
    for method in (None, "draft_model", "mtp"):
        refused(target, message, speculative_config={"model": "a/b", "method": method})
    for command in (["inspect", "a/b"], ["convert", "a/b", target.parent / "never-written"]):
        assert message in run(*command, status=2).err


def test_a_lora_adapter_is_called_that(run, target, hub, folder):
    adapter = '{"peft_type": "LORA", "base_model_name_or_path": "org/base"}'
    (hub / "adapter_config.json").write_text(adapter)
    assert_refused_everywhere(run, target, "a/b is a LoRA adapter, not a whole model")
    # Some trainers save the base model's config beside the adapter, or the adapter beside a merged model.
    (folder / "adapter_config.json").write_text(adapter)
    assert specjax.LLM(folder)._loaded.tokenizer
    (folder / "model.safetensors").unlink()
    refused(folder, "Merge it into org/base")


def test_an_unknown_family_is_called_that_whatever_its_quantisation(run, target, hub):
    config = {"model_type": "gpt_neox", "architectures": ["GPTNeoXForCausalLM"]}
    (hub / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    assert_refused_everywhere(run, target, "a/b is a model of the family 'gpt_neox' (GPTNeoXForCausalLM)")
