"""A later start loads its programs and maps its weights, and never takes one that was made for another."""

import gc
import json
import os
import shutil
import subprocess
import sys

import exactness
import families
import jax
import pretend
import published
import pytest
import tiny

import specjax
from specjax import InputError, SamplingParams
from specjax.checkpoint import cache_entries, weight_cache
from specjax.checkpoint.cache_entries import key_of, trim
from specjax.engine import programs
from specjax.engine.startup.program_cache import ProgramCache
from specjax.importing import without_collections
from specjax_kernels import Backend, cpu

SIZES = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 32}
pytestmark = pytest.mark.usefixtures("one_bucket")


def answer(llm):
    reply = tiny.complete(llm, tiny.random_tokens(9), SamplingParams(seed=1, max_tokens=8, logprobs=1))
    return reply.token_ids, reply.cumulative_logprob


def counting(monkeypatch, owner, name, wrap=lambda function: function):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, wrap(lambda *args: calls.append(args) or original(*args)))
    return calls


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The folder of an empty cache of programs."""
    monkeypatch.setattr(programs, "ProgramCache", ProgramCache)
    monkeypatch.setattr("specjax.engine.startup.program_cache.program_folder", lambda: tmp_path / "programs")
    return tmp_path / "programs"


@pytest.fixture
def traced(saved, monkeypatch):
    return counting(monkeypatch, programs.Programs, "build")


@pytest.mark.parametrize("card", [None, pytest.param("mi300x", marks=pytest.mark.rocm)])
def test_a_second_engine_traces_nothing_and_gives_the_same_text(target, near, traced, card):
    settings = SIZES | {"speculative_config": {"model": str(near), "num_speculative_tokens": 2}}
    expected = answer(pretend.llm(card, target, **settings))
    assert len(traced) >= 2
    traced.clear()
    assert answer(pretend.llm(card, target, **settings)) == expected and not traced


def test_lost_and_damaged_programs_are_replaced_although_jax_has_them(target, saved, traced):
    expected = answer(specjax.LLM(target, **SIZES))
    for damage in (lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-50])):
        [entry] = saved.iterdir()
        damage(entry)
        for traces in (1, 0):
            traced.clear()
            assert answer(specjax.LLM(target, **SIZES)) == expected and len(traced) == traces


def test_an_engine_runs_where_no_program_can_be_saved(target, saved):
    saved.write_text("This is no folder.")
    assert answer(specjax.LLM(target, **SIZES))[0]


def test_whatever_changes_a_program_changes_its_key(target, near, saved, tmp_path, monkeypatch):
    def key(model=target, **settings):
        return specjax.LLM(model, **SIZES | settings)._engine.runner.programs._saved._entry("verify")

    assert key() == key(near) is not None  # The weights are arguments.
    keys = [
        key(),
        key(tiny.edited(target, tmp_path / "eps", rms_norm_eps=0.1)),
        key(hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
        key(dtype="bfloat16"),
        key(quantization="int8"),
        key(kernels="reference"),
        key(max_model_len=64),
        *(
            key(speculative_config={"model": str(near), "draft_sample_method": x})
            for x in ("greedy", "coupled")
        ),
    ]
    with jax.default_matmul_precision("highest"):
        keys.append(key())
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " --xla_cpu_enable_fast_min_max=true")
    keys.append(key())
    monkeypatch.setattr(cache_entries, "_SOURCE", "another release")
    keys.append(key())
    llm = specjax.LLM(target, **SIZES)
    llm._loaded.layout.ops.dropped.add("attention")
    keys.append(llm._engine.runner.programs._saved._entry("verify"))
    assert len(set(keys) - {None}) == len(keys)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_has_a_key(name, saved, tmp_path):
    folder = families.save_release(name, families.build(name), tmp_path)
    assert specjax.LLM(folder, **SIZES)._engine.runner.programs._saved._key


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark"])
def test_every_published_drafter_has_a_key(method, deep, saved, tmp_path):
    drafter = {"model": str(published.save(f"speculators-{method}", tmp_path))}
    assert specjax.LLM(deep, **SIZES, speculative_config=drafter)._engine.runner.programs._saved._key


def test_code_that_no_digest_covers_has_no_key():
    assert key_of(Backend()) and not key_of(lambda: 0) and not key_of([tiny.ids])


_START = """
import json, sys, specjax
from specjax.engine.programs import Programs
build, Programs.build = Programs.build, lambda *args: print("traced") or build(*args)
drafter = {"method": "ngram", "num_speculative_tokens": 2}
llm = specjax.LLM(sys.argv[1], speculative_config=drafter, max_num_seqs=1, **json.loads(sys.argv[2]))
print(llm.generate("Hello", specjax.SamplingParams(seed=0, max_tokens=4))[0].outputs[0].token_ids)
print([name for name in ("torch", "transformers.models") if name in sys.modules])
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_a_second_process_neither_traces_nor_imports_what_it_does_not_need(target, tmp_path, devices):
    def start(seed):
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": seed}
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, "-c", _START, target, json.dumps({"tensor_parallel_size": devices})]
        return subprocess.check_output(command, env=variables, text=True)

    first, second = start("1").splitlines(), start("2").splitlines()
    assert first[0] == "traced" and second == [first[-2], "[]"]


@pytest.fixture
def tiled(tmp_path, monkeypatch):
    """A list that grows with each matrix that is tiled. The cache is empty, and takes tiny models."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    return counting(monkeypatch, cpu.CpuBackend, "load_weight", staticmethod)


@exactness.ON_CPU_KERNELS
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_second_engine_maps_the_weights_of_target_and_draft_model(target, near, tiled, settings):
    def start():
        drafter = {"model": str(near), "num_speculative_tokens": 2}
        llm = specjax.LLM(target, **SIZES | settings, speculative_config=drafter)
        return answer(llm), [array.tobytes() for array in jax.tree.leaves(llm._loaded.models)]

    expected = start()
    assert tiled
    tiled.clear()
    assert start() == expected and not tiled


@exactness.ON_CPU_KERNELS
def test_changed_weights_and_damaged_entries_are_tiled_again(target, near, tiled, tmp_path):
    model, expected = shutil.copytree(target, tmp_path / "model"), answer(specjax.LLM(near, **SIZES))
    shutil.rmtree(folder := tmp_path / "cache" / "specjax" / "weights")
    assert answer(specjax.LLM(model, **SIZES)) != expected
    before = (weights := model / "model.safetensors").stat()
    weights.write_bytes((near / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` and `rsync` may leave it.
    assert answer(specjax.LLM(model, **SIZES)) == expected
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    for size in (0, 5, len(whole) // 2, len(whole) - 1):
        entry.unlink()
        entry.write_bytes(whole[:size])
        assert answer(specjax.LLM(model, **SIZES)) == expected and entry.read_bytes() == whole


@exactness.ON_CPU_KERNELS
def test_the_cache_of_weights_keeps_to_its_limit(target, near, tiled, tmp_path, monkeypatch):
    folder = tmp_path / "cache" / "specjax" / "weights"
    monkeypatch.setenv("SPECJAX_WEIGHT_CACHE_GB", "0")
    specjax.LLM(target, **SIZES)
    assert not folder.exists()
    monkeypatch.setenv("SPECJAX_WEIGHT_CACHE_GB", "")
    specjax.LLM(target, **SIZES)
    [first] = folder.iterdir()
    monkeypatch.setenv("SPECJAX_WEIGHT_CACHE_GB", str(1.2 * first.stat().st_size / 1e9))
    specjax.LLM(near, **SIZES)
    [second] = folder.iterdir()
    assert second != first
    monkeypatch.setenv("SPECJAX_WEIGHT_CACHE_GB", "lots")
    with pytest.raises(InputError, match="SPECJAX_WEIGHT_CACHE_GB must be a number of gigabytes"):
        specjax.LLM(target, **SIZES)


def test_trimming_keeps_the_entries_that_were_used_last(tmp_path):
    for age, name in enumerate("abcd"):
        (tmp_path / name).write_text("12345")
        os.utime(tmp_path / name, (0, 1000 - age))
    cache_entries.mark_used(tmp_path / "d")
    trim(tmp_path, 12)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "d"]


def test_an_import_leaves_the_garbage_collector_as_it_was():
    with without_collections():
        with without_collections():
            pass
        assert not gc.isenabled()
    assert gc.isenabled() and not gc.get_freeze_count()
