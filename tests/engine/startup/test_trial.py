"""A card's trial of its kernels and of graphs, with real child processes and interpreted kernels."""

import sys
from pathlib import Path

import jax
import pretend
import pytest
import tiny

import specjax
from specjax.engine.startup import trial
from specjax_kernels import CARDS
from specjax_kernels.gpu import PallasBackend, SimulatedBackend, trials

pytestmark = [
    pytest.mark.rocm,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="it pretends that the CPU is a GPU"),
]
ALL = dict(trials.TRIALS)


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """tune(faults, *trials): the backend after those trials, on a card with these faults."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("SPECJAX_HIP_GRAPHS", raising=False)

    def run(faults, *names):
        child = [sys.executable, Path(__file__).parents[2] / "helpers" / "faulty_trial.py", faults]
        monkeypatch.setattr(trial, "CHILD", child if faults is not None else [tmp_path / "no such program"])
        monkeypatch.setattr(trials, "TRIALS", {name: ALL[name] for name in names})
        return trial.tuned(pretend.pallas())

    return run


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        pytest.param(name, tiling, marks=[pytest.mark.slow] * (tiling > 0))
        for name in ALL
        for tiling in range(len(trials.tilings(name, CARDS["mi300x"].tiles)))
    ],
)
def test_each_kernel_passes_with_each_tiling(name, tiling):
    ops = pretend.pallas()
    assert trials.measure(ops, name, tiling).error < 0.01
    assert {kernel for kernel, *_ in ops._traced} >= set(ALL[name].kernels)


def test_wrong_and_slow_kernels_give_way_and_the_choice_is_kept(tune, caplog, tmp_path):
    names = "routing", "lookup", "DeltaNet"
    ops = tune("wrong slow slow_as_listed", *names)
    assert ops.dropped == {"routing", "lookup"} and ops.graphs
    assert ops.card.tiles.state_columns != CARDS["mi300x"].tiles.state_columns
    line = caplog.messages[-1]
    assert (
        "XLA's routing (the kernel: wrong results); XLA's lookup (the kernel: slower); DeltaNet with" in line
    )
    assert "graphs on (same text)" in line and "\n" not in line

    assert tune(None, *names) == ops
    [record] = (tmp_path / "cache").rglob("cards/*.json")
    record.write_text(record.read_text()[:50])
    assert not tune("graphs_differ", "routing").dropped


def test_a_crash_costs_only_what_crashed(tune):
    ops = tune("crash graphs_crash", "routing", "lookup")
    assert ops.dropped == {"routing"} and not ops.graphs
    assert ops.summary.count("its process ended with status -6") == 2 and "not tried" not in ops.summary


def test_a_kernel_does_not_give_way_to_a_reference_that_fails(tune):
    ops = tune("no_reference graphs_differ", "lookup")
    assert not ops.dropped and "not tried: lookup" in ops.summary


def test_graphs_that_change_the_text_stay_off_unless_the_user_says_otherwise(tune, monkeypatch):
    assert "graphs off (the text differed)" in tune("graphs_differ").summary
    monkeypatch.setenv("SPECJAX_HIP_GRAPHS", "1")
    assert tune(None).graphs
    monkeypatch.setenv("SPECJAX_HIP_GRAPHS", "0")
    assert "graphs off (as set)" in tune(None).summary


@pytest.mark.parametrize("faults", [None, "no_device"])
def test_a_trial_that_cannot_run_changes_nothing_and_is_tried_again(tune, faults):
    ops = tune(faults, "routing")
    assert (ops.card, ops.dropped, ops.graphs) == (CARDS["mi300x"], set(), False)
    assert "not tried" in ops.summary
    assert tune("wrong graphs_differ", "routing").dropped == {"routing"}


def test_a_child_that_hangs_does_not_stop_the_start(tune, monkeypatch):
    monkeypatch.setattr(trial, "_SECONDS", 0.1)
    assert "not tried" in tune("", "routing").summary


def test_an_engine_starts_with_the_choice_unless_the_trial_is_off(tune, target, monkeypatch, one_bucket):
    tune("crash graphs_differ", "routing")
    monkeypatch.setattr(SimulatedBackend, "wants_trial", PallasBackend.wants_trial)

    def started():
        return pretend.llm("mi300x", target, max_num_seqs=1, max_num_batched_tokens=4)

    llm = started()
    assert llm._loaded.layout.ops.dropped == {"routing"}
    params = specjax.SamplingParams(max_tokens=3, ignore_eos=True)
    assert len(tiny.complete(llm, [5], params).token_ids) == 3
    monkeypatch.setenv("SPECJAX_TRIAL", "0")
    assert not started()._loaded.layout.ops.dropped
