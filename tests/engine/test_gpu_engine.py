"""The engine on the GPU's path: in interpret mode, or on the GPU that there is."""

import json
import os
import subprocess
import sys

import jax
import pretend
import published
import pytest
import tiny

import specjax
from specjax import DeviceError, SamplingParams
from specjax.bench.check import kernels, models
from specjax.bench.check.report import describe
from specjax.bench.check.rounds import Rounds
from specjax.bench.drafts import draft_logits
from specjax.bench.measure import run_jobs
from specjax.engine.programs import Programs
from specjax_kernels import Backend, environment
from specjax_kernels.cards import CARDS, find_card
from specjax_kernels.gpu import SimulatedBackend, matmul

pytestmark = pytest.mark.rocm
GREEDY = SamplingParams(temperature=0, max_tokens=25, ignore_eos=True)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it pretends that the CPU is a GPU")


@pytest.mark.parametrize(
    ("settings", "near_tie", "accepted"),
    [
        ({"dtype": "float32"}, 1e-4, 1),
        ({"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "fp8_e4m3"}, 0.5, 0.6),
    ],
    ids=str,
)
def test_the_text_is_the_oracles(target, oracle, monkeypatch, settings, near_tie, accepted):
    ops = pretend.use(monkeypatch, pretend.pallas())
    llm = specjax.LLM(
        target,
        speculative_config={"model": target, "num_speculative_tokens": 4},
        max_num_seqs=1,
        max_num_batched_tokens=5,
        **settings,
    )
    assert {cache.pages[0].keys.dtype.itemsize for cache in llm._engine.runner.state.caches} == {
        1 if "kv_cache_dtype" in settings else 4
    }
    for prompt in (tiny.random_tokens(length) for length in (21, 4)):
        done = tiny.complete(llm, prompt, GREEDY)
        logits = tiny.logits_of(oracle, prompt + done.token_ids[:-1])[len(prompt) - 1 :]
        assert (logits.max(1) - logits[range(25), done.token_ids]).max() < near_tie
        assert done.stats.num_accepted_tokens / done.stats.num_draft_tokens >= accepted
    assert not ops.dropped


@pytest.mark.parametrize("case", ["speculators-eagle3", "speculators-dspark-gated"])
def test_tapped_drafters_in_the_gpus_dtypes(deep, monkeypatch, tmp_path, case):
    pretend.use(monkeypatch, pretend.pallas())
    llm = specjax.LLM(deep, speculative_config={"model": published.save(case, tmp_path)}, max_num_seqs=1)
    logits, _ = draft_logits(llm._loaded, published.TEXT, published.ANCHORS)
    assert abs(logits[..., published.DRAFT_IDS] - published.recorded(case)).mean() < 0.05


@on_cpu
def test_kernels_that_do_not_compile_give_way_to_their_references(target, llms, monkeypatch, caplog):
    settings = {"dtype": "float32", "quantization": "int8", "max_num_seqs": 1, "max_num_batched_tokens": 1}
    expected = tiny.complete(specjax.LLM(target, kernels="reference", **settings), [5, 6], GREEDY)
    ops = pretend.use(monkeypatch, SimulatedBackend())  # Triton has no CPU target.
    assert tiny.complete(specjax.LLM(target, **settings), [5, 6], GREEDY) == expected
    assert ops.dropped == {"attention", "matmul", "heads", "cache write", "sampling", "logprobs"}
    assert caplog.text.count("kernel did not compile") == 6

    monkeypatch.setattr(matmul, "product", lambda *args, **options: 1 / 0)
    ops = pretend.use(monkeypatch, pretend.pallas())
    assert tiny.complete(specjax.LLM(target, **settings), [5, 6], GREEDY) == expected
    assert ops.dropped == {"matmul"}


@on_cpu
def test_the_cache_takes_what_the_compiled_round_leaves(target, monkeypatch, tmp_path):
    folder, memory = tiny.edited(target, tmp_path, max_position_embeddings=8192), 6 << 20

    class Metered(Backend):
        def memory_budget(self, share, devices):
            return int(memory * share) - (sum(array.nbytes for array in jax.live_arrays()) - before)

    measured, working_bytes = [], Programs.working_bytes
    monkeypatch.setattr(
        Programs, "working_bytes", lambda self: measured.append(working_bytes(self)) or measured[-1]
    )
    pretend.use(monkeypatch, Metered(on_host=False))
    before = sum(array.nbytes for array in jax.live_arrays())
    loaded = specjax.LLM(
        folder, dtype="float32", gpu_memory_utilization=0.9, max_num_seqs=4, max_num_batched_tokens=16
    )._loaded
    weights = sum(array.nbytes for array in jax.tree.leaves(loaded.models))
    [working] = measured
    assert 0.93 < (weights + working + loaded.layout.pool_bytes) / (0.9 * memory) < 0.99


def test_a_share_of_the_card_is_a_share_of_all_its_memory(monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": 800, "bytes_in_use": 100}

    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.8")
    assert [Backend(on_host=False).memory_budget(share, [Device()]) for share in (0.5, 0.9)] == [400, 700]


@pytest.mark.parametrize(
    ("step", "says"), [("load_weight", "quantization"), ("new_cache", "gpu_memory_utilization")]
)
def test_running_out_of_memory_says_what_to_lower(target, monkeypatch, step, says):
    def exhausted(*args):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."
        )

    monkeypatch.setattr(Backend, step, exhausted)
    with pytest.raises(DeviceError, match=f"ran out of memory.*{says}"):
        specjax.LLM(target, kernels="reference")


def test_rocms_defaults_yield_to_the_user(monkeypatch):
    def defaults(rocm=True, **given):
        monkeypatch.setattr(environment, "has_plugin", lambda platform: rocm and platform == "rocm")
        monkeypatch.setattr(os, "environ", given)
        environment.set_defaults(0.9)
        once = dict(given)
        environment.set_defaults(0.5)
        monkeypatch.undo()
        assert given == once
        return given

    ours = defaults()
    assert (
        "--xla_gpu_enable_command_buffer= " in ours["XLA_FLAGS"] and ours["XLA_CLIENT_MEM_FRACTION"] == "0.9"
    )
    theirs = defaults(
        XLA_FLAGS="--xla_gpu_enable_triton_gemm=true",
        SPECJAX_HIP_GRAPHS="1",
        XLA_PYTHON_CLIENT_MEM_FRACTION=".5",
    )
    assert (
        theirs["XLA_FLAGS"] == "--xla_gpu_enable_nccl_comm_splitting=false --xla_gpu_enable_triton_gemm=true"
    )
    assert "XLA_CLIENT_MEM_FRACTION" not in theirs and defaults(rocm=False) == {}
    # XLA aborts on a flag that it does not know.
    subprocess.run(
        [sys.executable, "-c", "import jax; jax.numpy.ones(1) + 1"], env=os.environ | ours, check=True
    )


def test_an_unlisted_card_borrows_tiles_but_no_peak_figures():
    assert find_card("AMD Instinct MI300X VF", "gfx942", 304) == CARDS["mi300x"]
    assert find_card("AMD Instinct MI325X", "gfx942", 304).bandwidth == 6e12
    assert find_card("Radeon RX 7900 XTX", "gfx1100", 96).memory == 24 * 2**30
    assert not find_card("NVIDIA GH200 480GB", "9.0", 132).bandwidth
    sibling, stranger = (
        find_card("AMD Instinct MI308X", "gfx942:sramecc+", 304),
        find_card("Radeon RX 7900 XT", "gfx1100", None),
    )
    assert (sibling.tiles, stranger.tiles) == (CARDS["mi300x"].tiles, CARDS["r9700"].tiles)
    assert not sibling.bandwidth and not stranger.bandwidth


def test_the_doctors_check(run, tmp_path):
    out, _ = run("doctor", "--check", "--output", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    checks = report["checks"]
    assert (report["format_version"], report["passed"], report["finished"]) == (1, True, True)
    assert all(name in out for name in checks) and not any("skipped" in check for check in checks.values())
    assert checks["matmul, 8 rows, int8"]["xla_microseconds"] > 0 < checks["plain step"]["share_of_bandwidth"]
    for drafter in ("eagle3", "dflash", "dspark"):
        assert checks[f"{drafter} round"]["synthetic_accepted_length"] == pytest.approx(4, abs=0.2)
    assert checks["near-ties"]["tokens"] > checks["near-ties"]["flips"]
    assert (
        "Cannot write" in run("doctor", "--check", "--output", tmp_path / "report.json" / "a", status=2).err
    )


def test_on_a_card_the_doctor_counts_the_round(tmp_path, monkeypatch):
    brief = [([1, 2], SamplingParams(temperature=0, max_tokens=3))]  # Interpreted kernels are slow.
    monkeypatch.setattr("specjax.bench.check.rounds.run_jobs", lambda engine, _: run_jobs(engine, brief))
    result = Rounds(pretend.pallas(), tmp_path, models.SMALL, 1).plain()
    assert result["launches"] > 20 and result["bytes_written"] > 0 < result["working_bytes"]
    assert f"{result['launches']} launches, {result['host_waits']} host waits" in describe(result)


@on_cpu
def test_the_doctor_runs_the_pallas_kernels_and_fails_a_wrong_one(monkeypatch):
    def passes(word):
        cases = [
            (name, case)
            for name, case in kernels.Bench(pretend.pallas(), models.SMALL).cases()
            if word in name
        ]
        return [case(name).passed for name, case in cases]

    assert passes("fp8") == [True] * 3
    right = matmul.product
    monkeypatch.setattr(matmul, "product", lambda *args, **options: right(*args, **options).at[0].set(0))
    assert passes("rows, int4") == [False]


def test_inspect_works_from_configs_alone(run, tmp_path):
    target, drafters = models.write_configs(tmp_path, models.QWEN3_8B)
    args = "inspect", target, "--spec-model", drafters["dflash"]["model"], "--device"
    one, four = (json.loads(run(*args, "MI355X", "-tp", size, "--json").out) for size in (1, 4))
    assert one["bytes"]["target weights"] == pytest.approx(16.38e9, rel=1e-3)
    assert four["bytes"]["target weights"] == pytest.approx(16.38e9 / 4, rel=1e-3)
    assert one["bytes"]["target KV cache"] / one["cache_tokens"] == pytest.approx(144 << 10, rel=1e-3)
    assert 0.95 < sum(one["bytes"].values()) / (0.92 * 288 * 2**30) < 1
    assert four["sequences_at_context"] == four["cache_tokens"] // 4096 > 4 * one["sequences_at_context"]
    read = 16.38e9 - 151936 * 4096 * 2 + 4096 * (144 << 10)  # All but the embedding, and the context.
    assert one["roofline"]["plain_step_ms"] == pytest.approx(read / 8e9, rel=1e-3)
    assert 1.2 < one["roofline"]["round_ms"] / one["roofline"]["plain_step_ms"] < 1.25
    assert "estimate, not a measurement" in run(*args, "radeon r9700").out
    assert "Did you mean 'mi355x'" in run(*args, "mi355", status=2).err
    assert "Sizes that do: 1, 2, 4, 8, 16, 32." in run(*args, "mi300x", "-tp", 3, status=2).err
    assert "is available" in run(*args, "r9700", "--dtype", "float32", status=2).err
