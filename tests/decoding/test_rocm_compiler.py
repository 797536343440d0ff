"""Budgets for the round, as AMD's compiler builds it from full-width configs. These are counts, not times."""

import json
import multiprocessing
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import amd
import compile_pairs
import pairs
import pytest

from specjax.config import EngineConfig
from specjax.engine import model_spec
from specjax.engine.startup import memory

pytestmark = [
    *amd.MARKS,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="AMD's compiler needs x86-64"),
]
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compile_rocm.py"
MOST_BYTES = 150e6
AUTO = {"num_speculative_tokens": "auto"}
CHEAP_HEAD = {"draft_lm_head_quantization": "nvfp4"}


@pytest.fixture(scope="module")
def compiler():
    """compiler(function, *args) runs in a process without the tests' XLA flags."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, XLA_FLAGS=""):
            pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result()


def broken_budgets(counts, launches):
    broken = {
        "launches": counts.launches.total() > launches,
        "host waits": counts.host_waits,
        "copies": counts.copies,
        "bytes written": counts.bytes_written > MOST_BYTES,
    }
    return [name for name, over in broken.items() if over]


@pytest.mark.parametrize(
    ("name", "method", "card", "spec", "settings", "launches"),
    [
        ("Llama-3.1-8B", "eagle3", "r9700", AUTO, {"quantization": "int8"}, 265),
        ("Qwen3-8B", "draft_model", "r9700", AUTO, {"tensor_parallel_size": 8}, 510),
        (
            "Qwen3-8B",
            "dspark",
            "mi355x",
            {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"},
            {},
            340,
        ),
        ("Qwen3-30B-A3B", "suffix", "mi300x", {}, {"kv_cache_dtype": "fp8"}, 145),
        ("gpt-oss-20b", "eagle3", "r9700", AUTO, {"kv_cache_dtype": "fp8"}, 280),
        ("Qwen3.8-27B", "dflash2", "r9700", AUTO | CHEAP_HEAD, compile_pairs.ONE_CARD, 345),
        ("Qwen3.6-35B-A3B", "mtp", "mi300x", {}, {}, 610),
        ("gemma-4-26B-A4B", "assistant", "mi355x", AUTO, {}, 600),
        ("DeepSeek-V3.2", "mtp", "mi300x", {}, {}, 800),
        ("Kimi-K2.5", "eagle3", "mi355x", {}, {}, 600),
        ("MiniMax-M3", "ngram", "mi355x", {}, {}, 215),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_and_method_with_four_layers(
    compiler, tmp_path, name, method, card, spec, settings, launches
):
    """Each budget of launches is about 5% above the count on jax 0.10.2."""
    settings = pairs.write(tmp_path, name, method, layers=4) | settings
    settings["speculative_config"] |= spec
    decoding, prefill = compiler(compile_pairs.count, card, settings).values()
    assert (prefill.host_waits, prefill.copies) == (0, [])
    assert not broken_budgets(decoding, launches), f"{decoding}: {decoding.launches}"


def test_capture_adds_few_launches_and_no_wait_or_copy(compiler, tmp_path):
    settings = pairs.write(tmp_path, "Qwen3-8B", "eagle3", layers=4)
    settings["speculative_config"] |= AUTO
    rounds = "decoding", "prefill", "plain"
    without = compiler(compile_pairs.count, "mi300x", settings, rounds)
    settings["speculative_config"]["learn_dir"] = str(tmp_path / "unused")
    for name, counts in compiler(compile_pairs.count, "mi300x", settings, rounds).items():
        assert (counts.host_waits, counts.copies) == (0, [])
        assert counts.launches.total() <= without[name].launches.total() + 2
        assert counts.bytes_written > without[name].bytes_written


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "launches"), [(None, 450), ("dflash", 600), ("dspark", 600), ("eagle3", 750)]
)
def test_qwen3_8b_whole_through_the_command(tmp_path, method, launches):
    settings = pairs.write(tmp_path, "Qwen3-8B", method or "ngram")
    flags = ["--speculative-config", json.dumps(settings["speculative_config"])] * bool(method)
    flags += [
        "--temperature",
        "0.6",
        "--top-p",
        "0.95",
        "--top-k",
        "20",
        "--dump",
        tmp_path / "hlo",
        "--json",
    ]
    dumps = f"--xla_dump_to={tmp_path / 'xla'} --xla_dump_hlo_module_re=verify|propose"
    output = subprocess.check_output(
        [sys.executable, SCRIPT, settings["model"], "--device", "MI300X", *flags],
        env=os.environ | {"XLA_FLAGS": dumps, "SPECJAX_HIP_GRAPHS": "1"},
    )
    report = json.loads(output)
    assert 36 * 8 < report["launches"] <= launches and report["bytes_written"] <= MOST_BYTES
    assert report["host_waits"] == report["weight_or_cache_copies"] == 0
    assert len(list((tmp_path / "hlo").glob("*.hlo"))) == {None: 1, "eagle3": 8}.get(method, 2)
    sequences = [file.read_text() for file in (tmp_path / "xla").glob("*thunk_sequence_after*")]
    outermost = [re.findall(r"^\d+: (\w+)", text, re.MULTILINE) for text in sequences]
    assert outermost == [["kCommandBuffer"]] * (1 + bool(method))


@pytest.mark.parametrize("num_drafts", [7, "auto"])
def test_a_27b_in_mxfp4_fits_one_r9700_with_the_default_settings(tmp_path, num_drafts):
    """It has few slots there, and the logits of 256 slots would not fit."""
    settings = pairs.write(tmp_path, "Qwen3.5-27B", "dflash") | compile_pairs.ONE_CARD
    settings["speculative_config"]["num_speculative_tokens"] = num_drafts
    plan = model_spec(EngineConfig.of(load_format="dummy", **settings), card="r9700")
    layout = memory.fit(plan.config, plan.layout, plan.budget())
    assert 8 <= layout.num_slots < plan.layout.num_slots and layout.max_len > 32768


def test_the_budgets_catch_a_float32_copy_and_a_branch(compiler, tmp_path):
    settings = pairs.write(tmp_path, "Qwen3-8B", "ngram", layers=2) | {"speculative_config": None}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 1}
    assert broken_budgets(compiler(amd.count_with_fault, None, settings), 100) == []
    copied = compiler(amd.count_with_fault, "lone rows", settings)
    assert broken_budgets(copied, 100) == ["copies", "bytes written"]
    assert any("f32[24576,4096]" in copy for copy in copied.copies)
    assert "host waits" in broken_budgets(compiler(amd.count_with_fault, "branches", settings), 100)
