"""Learning through `LLM`: the gain, the swap, the versions, and what can go wrong."""

import contextlib
import errno
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import own_drafters
import published
import pytest
import quantisers
import safetensors.numpy
import tiny
import torch
import traffic
from served import wait_for

import specjax
from specjax import InputError
from specjax.engine import programs
from specjax.learning import fine_tuning, learner, process
from specjax.learning.folder import LearnFolder
from specjax.training.batches import Rows

CASE = "speculators-eagle3"


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_buckets", lambda first, last, growth: [last])
        yield


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return published.save(CASE, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def learned(deep, drafter, tmp_path_factory):
    """A folder with answers and version 1, which a real child process trained, and that attempt's result."""
    with contextlib.chdir(drafter.parent):  # Relative names have to outlast a change of directory.
        llm = traffic.start(deep, drafter.name, (folder := tmp_path_factory.mktemp("learned")).name)
    traffic.serve(llm, 160)
    traffic.set_rate(folder)
    return folder, llm.learn(max_seconds=600)


@pytest.fixture
def folder(learned, tmp_path):
    return shutil.copytree(learned[0], tmp_path / "dir")


@pytest.fixture
def unlearned(folder):
    """The same answers, from which nothing has been learned yet."""
    (folder / "state.json").unlink()
    shutil.rmtree(folder / "drafters")
    traffic.set_rate(folder)
    return folder


def drafts(llm):
    """What tells one drafter from another: how each of some requests' drafts fared."""
    llm.reset_prefix_cache()
    return [done.stats for done in traffic.serve(llm, 16, seed=99)]


def warnings(caplog):
    """All but the one that a random drafter earns."""
    return [message for message in caplog.messages if "drafting gains nothing" not in message]


def without_learning(target, drafter, spec=None, **settings):
    return traffic.start(target, drafter, None, spec, **settings)


def check_learning(target, drafter, tmp_path, compilations, spec=None, **settings):
    llm = traffic.start(target, drafter, tmp_path / "dir", spec, **settings)
    before = traffic.serve(llm, 32, seed=1)
    traffic.serve(llm, 128)
    traffic.set_rate(tmp_path / "dir", 4 if drafter else 40)
    result = llm.learn()
    assert result.swapped and result.version == 1, result.message
    compilations.clear()
    after = traffic.serve(llm, 32, seed=1)
    assert traffic.texts(after) == traffic.texts(before) and not compilations
    return llm, traffic.accepted_length(before), traffic.accepted_length(after)


def test_with_the_default_settings_the_drafter_gains_and_no_text_changes(
    deep, drafter, tmp_path, monkeypatch, compilations
):
    traffic.in_this_process(monkeypatch)
    spec = {"num_speculative_tokens": None}
    _, before, after = check_learning(deep, drafter, tmp_path, compilations, spec, dtype="auto")
    assert after > before + 0.08


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("speculators-dspark", {"quantization": "int8"}),
        ("zlab-dflash2", {}),
        ("specforge-eagle3", {}),
        pytest.param("zlab-scales-last-layer", {"kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("deepspec-dspark-rnn", {}, marks=slow),
        pytest.param("speculators-eagle3-fc-norm-two-layers", {}, marks=slow),
    ],
)
def test_each_method_learns_and_a_version_is_an_ordinary_checkpoint_in_the_same_layout(
    deep, tmp_path, monkeypatch, compilations, case, settings
):
    traffic.in_this_process(monkeypatch)
    original, version = published.save(case, tmp_path / "original"), tmp_path / "dir/drafters/0001"
    if case.startswith("zlab"):
        torch.save({"embedding": torch.linspace(-1, 1, 64)}, original / "mask_embedding.pt")
    llm, before, after = check_learning(deep, original, tmp_path, compilations, **settings)
    assert after > before + 0.08
    assert drafts(llm) == drafts(without_learning(deep, version, **settings))
    old, new = (safetensors.numpy.load_file(path / "model.safetensors") for path in (original, version))
    assert new.keys() == {name for name in old if not name.startswith("verifier_")}
    assert {path.name for path in original.iterdir()} <= {path.name for path in version.iterdir()}


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("deepseek", marks=slow)])
def test_a_targets_own_mtp_layer_learns(tmp_path, monkeypatch, compilations, name):
    traffic.in_this_process(monkeypatch)
    target = own_drafters.with_mtp(name, tmp_path / "target")[0]
    llm, before, after = check_learning(target, None, tmp_path, compilations, {"method": "mtp"})
    assert after > before + 0.08
    assert drafts(llm) == drafts(without_learning(target, tmp_path / "dir/drafters/0001"))


def test_a_quantised_release_keeps_its_formats_unless_its_columns_were_reordered(
    deep, tmp_path, monkeypatch, compilations
):
    traffic.in_this_process(monkeypatch)
    source = published.save("zlab", tmp_path / "source")
    for name, desc_act in ("plain", False), ("reordered", True):
        settings = {"bits": 8, "group_size": 32, "sym": False, "desc_act": desc_act}
        quantisers.with_random_codes(source, tmp_path / name, "gptq", **settings)
    llm, before, after = check_learning(deep, tmp_path / "plain", tmp_path, compilations)
    assert after > before and llm._loaded.models.drafter.layers[0].mlp.down_proj.weight.format == "uint8"
    with pytest.raises(InputError, match="desc_act"):
        traffic.start(deep, tmp_path / "reordered", tmp_path / "other")


def test_a_head_that_was_cut_from_the_targets_takes_in_the_traffics_tokens(deep, tmp_path, monkeypatch):
    traffic.in_this_process(monkeypatch)
    tensors, head = (
        published.tensors_of("speculators-dspark"),
        tiny.oracle(deep).lm_head.weight.detach().numpy(),
    )
    tensors["lm_head.weight"] = head[published.DRAFT_IDS]
    llm = traffic.start(
        deep, published.save("speculators-dspark", tmp_path / "in", tensors), tmp_path / "dir"
    )
    tokens = np.concatenate(traffic.texts(traffic.serve(llm, 160)))
    monkeypatch.setattr(fine_tuning, "_RATE", 1e-3)
    assert llm.learn().swapped
    new = safetensors.numpy.load_file(tmp_path / "dir/drafters/0001/model.safetensors")
    ids = np.flatnonzero(new["t2d"])
    assert np.isin(tokens, ids).mean() > 0.7 > 0.5 > np.isin(tokens, published.DRAFT_IDS).mean()
    np.testing.assert_array_equal(ids, new["d2t"] + np.arange(len(ids)))
    np.testing.assert_array_equal(new["lm_head.weight"], head[ids])
    name, stays = "markov_head.markov_w2.weight", np.isin(ids, published.DRAFT_IDS)
    np.testing.assert_allclose(new[name][stays], tensors[name][np.isin(published.DRAFT_IDS, ids)], atol=0.02)
    assert abs(new[name][~stays]).max() < 0.02


def test_the_result_the_metrics_and_the_command_agree_and_a_restart_has_the_new_drafter(
    deep, drafter, learned, folder, run
):
    result = learned[1]
    assert result.swapped and result.accepted_length_after > result.accepted_length_before + 0.08
    assert result.num_answers + result.num_held_out == 160 and result.steps >= 30 and result.seconds < 600
    assert f"from {result.accepted_length_before:.2f} to {result.accepted_length_after:.2f}" in result.message
    assert not [path for path in learned[0].rglob("*") if path.stat().st_mode & 0o077]
    llm = traffic.start(deep, drafter, folder)
    assert drafts(llm) == drafts(without_learning(deep, folder / "drafters/0001"))
    figures = {f"accepted_length_{x}": getattr(result, f"accepted_length_{x}") for x in ("before", "after")}
    assert traffic.readings(llm).items() >= (figures | {"drafter_version": 1}).items()
    report = json.loads(run("learned", folder, "--json").out)
    assert report["versions"][1].items() >= (figures | {"path": str(folder / "drafters/0001")}).items()
    assert "* 1: from 0" in run("learned", folder).out


def test_an_operator_goes_back_to_the_original_and_learning_waits_until_it_is_resumed(
    deep, drafter, folder, run, monkeypatch
):
    traffic.in_this_process(monkeypatch)
    assert "* 0: the original" in run("learned", folder, "--use", "Original").out
    llm = traffic.start(deep, drafter, folder)
    assert drafts(llm) == drafts(without_learning(deep, drafter))
    with pytest.raises(InputError, match="--resume"):
        llm.learn()
    assert "Choose from: 0, 1." in run("learned", folder, "--use", 7, status=2).err
    assert "not a learn_dir" in run("learned", drafter, status=2).err
    run("learned", folder, "--resume")
    traffic.set_rate(folder)
    assert llm.learn().version == 2 and LearnFolder(folder).state().lineage == [2, 0]


def test_texts_stay_the_same_while_the_drafter_is_swapped_back_and_forth_under_load(
    deep, drafter, folder, compilations
):
    expected = traffic.texts(traffic.serve(specjax.LLM(deep, **traffic.SIZES), 64, max_tokens=90))
    llm, swaps = traffic.start(deep, drafter, folder, {"num_speculative_tokens": None}), 0
    llm.warm_up()
    llm._driver.threaded()
    compilations.clear()
    with ThreadPoolExecutor(1) as pool:
        while swaps < 6:
            job = pool.submit(traffic.serve, llm, 64, max_tokens=90)
            while not job.done():
                LearnFolder(folder).choose(swaps % 2)
                llm._learner.follow(llm._driver.on_each)
                assert llm._learner.state.version == swaps % 2
                swaps += llm._engine.busy
            assert traffic.texts(job.result()) == expected
    assert not compilations


def test_a_harmful_update_is_refused_and_the_next_one_is_gentler(deep, drafter, folder, monkeypatch, caplog):
    traffic.in_this_process(monkeypatch)
    sampled = Rows.sampled

    def mislabelled(*arguments):
        row = sampled(*arguments)
        return row._replace(top_ids=(row.top_ids + 1) % published.DRAFT_VOCAB)

    monkeypatch.setattr(Rows, "sampled", mislabelled)
    llm = traffic.start(deep, drafter, folder)
    before = drafts(llm)
    with caplog.at_level("INFO", "specjax"):
        result = llm.learn()
    assert not result.swapped and result.accepted_length_after < result.accepted_length_before
    assert "Version 1 of the drafter stays" in caplog.text and drafts(llm) == before
    assert LearnFolder(folder).versions() == [1] and not (folder / "candidate").exists()
    assert LearnFolder(folder).state().rate_factor == pytest.approx(1 / 3)


def in_child(code):
    return [sys.executable, "-c", code]


FULL_DISK = """import resource, runpy, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
import jax; jax.config.update("jax_enable_compilation_cache", False)
runpy.run_module("specjax.learning.attempt", run_name="__main__")"""


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (None, {}, "loss stopped being finite"),
        (in_child("import os; os.kill(os.getpid(), 9)"), {}, "signal 9. The usual cause is a lack of memory"),
        (in_child("raise RuntimeError('no driver')"), {}, "status 1: RuntimeError: no driver"),
        (in_child("import time; time.sleep(600)"), {"max_seconds": 0.5}, "Raise max_seconds"),
        (in_child(FULL_DISK), {}, "Check the folder and the free space"),
    ],
    ids=["diverges", "killed", "crashes", "hangs", "cannot write"],
)
def test_a_trainer_that_fails_gets_one_message_and_the_last_good_drafter_stays(
    deep, drafter, folder, monkeypatch, caplog, command, options, words
):
    if command:
        monkeypatch.setattr(process, "COMMAND", command)
    else:
        traffic.in_this_process(monkeypatch)
        traffic.set_rate(folder, 1e30)
    llm = traffic.start(deep, drafter, folder)
    before, result = drafts(llm), llm.learn(**options)
    assert (result.swapped, result.version, result.accepted_length_after) == (False, 1, None)
    assert words in result.message and warnings(caplog) == [result.message]
    assert drafts(llm) == before and traffic.readings(llm)["failures"] == 1
    assert not (folder / "candidate").exists()


# It publishes the candidate, and is killed before its k-th change to the file system.
KILLED = """import os, sys
from specjax.learning.folder import LearnFolder
left = int(sys.argv[2])
def count(event, args):
    global left
    writes = event == "open" and "partial" in str(args[0])
    if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.chmod"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
LearnFolder(sys.argv[1]).publish(5, 5, 1.0, 2.0)
"""


def test_a_kill_at_any_step_of_a_swap_leaves_a_drafter_that_loads(deep, drafter, folder, tmp_path, caplog):
    for version in range(1, 6):  # With these, the swap also deletes an old version.
        shutil.copytree(folder / "drafters/0001", folder / "candidate")
        if version < 5:
            LearnFolder(folder).publish(version, version, 1.0, 2.0)
    expected, served = drafts(without_learning(deep, folder / "candidate")), []
    # One process imports, and each of its forks is killed a step later than the one before.
    driver = f"""import os, shutil, sys, itertools, specjax.learning.folder
for k in itertools.count():
    sys.argv[1:] = str(shutil.copytree({str(folder)!r}, {str(tmp_path)!r} + f"/killed-{{k:02}}")), k
    if not (child := os.fork()):
        exec({KILLED!r})
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break"""
    subprocess.run(in_child(driver), check=True)
    for killed in sorted(tmp_path.glob("killed-*")):
        llm = traffic.start(deep, drafter, killed)
        served.append(traffic.readings(llm)["drafter_version"])
        assert drafts(llm) == expected and not [*killed.glob("candidate"), *killed.glob(".*")]
    assert served == sorted(served) and served.count(5) > 3 and served.count(6) > 3 and not warnings(caplog)


def test_a_damaged_version_gives_way_to_the_one_that_it_came_from(deep, drafter, folder, caplog, monkeypatch):
    traffic.in_this_process(monkeypatch)
    os.truncate(folder / "drafters/0001/model.safetensors", 5000)
    llm = traffic.start(deep, drafter, folder)
    assert drafts(llm) == drafts(without_learning(deep, drafter))
    traffic.set_rate(folder)
    assert llm.learn().version == 2 and LearnFolder(folder).state().lineage == [2, 0]
    assert len(warnings(caplog)) == 1 and "Version 1 of the drafter does not load" in caplog.text


def test_an_operators_choice_during_an_attempt_wins(deep, drafter, unlearned, monkeypatch):
    traffic.in_this_process(monkeypatch)
    run = learner.run_child
    monkeypatch.setattr(learner, "run_child", lambda *args: LearnFolder(unlearned).choose(0) or run(*args))
    result = traffic.start(deep, drafter, unlearned).learn()
    assert not result.swapped and "operator" in result.message and not LearnFolder(unlearned).versions()


def test_training_is_cut_short_to_end_by_the_deadline(deep, drafter, unlearned, monkeypatch):
    traffic.in_this_process(monkeypatch)
    result = traffic.start(deep, drafter, unlearned).learn(max_seconds=0.01)
    assert result.steps == 1 and result.accepted_length_after is not None


def test_a_folder_for_another_model_or_in_use_is_refused_before_any_weight_loads(
    deep, drafter, folder, tmp_path, monkeypatch
):
    first = traffic.start(shutil.copytree(deep, tmp_path / "moved"), drafter, folder)
    with monkeypatch.context() as patch:
        patch.delattr(specjax.engine.startup.loading.ModelSpec, "load")
        with pytest.raises(InputError, match="in use by another server or LLM"):
            traffic.start(deep, drafter, folder)
        first.cycle, first = first, None
        tuned = tiny.save_model(tmp_path / "tuned", noise=0.01, num_hidden_layers=published.LAYERS)
        with pytest.raises(InputError, match=f"made for the target {deep}"):
            traffic.start(tuned, drafter, folder)
        with pytest.raises(InputError, match=f"made for the drafter {drafter.name}"):
            traffic.start(deep, folder / "drafters/0001", folder)
    assert traffic.readings(traffic.start(deep, drafter, folder))["drafter_version"] == 1


def test_other_mistakes_are_named(deep, drafter, near, folder, tmp_path, caplog):
    def refused(words, drafter=drafter, folder=tmp_path / "new", spec=None, **settings):
        with pytest.raises(InputError, match=words):
            traffic.start(deep, drafter, folder, spec, **settings)

    refused("cannot learn from traffic", near)
    refused("cannot learn from traffic", None, spec={"method": "ngram"})
    refused("text depends on the drafter", spec={"draft_sample_method": "probabilistic"})
    refused("no spare device", spec={"learn_device": 0})
    refused("learn_time_share=10", spec={"learn_time_share": 10})
    refused("Random weights", load_format="dummy")
    refused("learn_dir='' is not valid", folder="")
    refused("Cannot use .* as learn_dir", folder=drafter / "config.json")
    mode = drafter.stat().st_mode
    refused("has other files in it", folder=drafter)
    assert drafter.stat().st_mode == mode and len([*drafter.iterdir()]) == 2
    (folder / "state.json").write_text("{")
    refused("state.json is damaged", folder=folder)
    refused(
        "Upgrade specjax", folder=tiny.edited(folder, tmp_path / "later", "settings.json", format_version=2)
    )

    llm = traffic.start(deep, drafter, tmp_path / "new")
    traffic.serve(llm, 8)
    with pytest.raises(InputError, match="about 100 different prompts"):
        llm.learn()
    for seconds in (0, -1, float("nan"), "60", True):
        with pytest.raises(InputError, match="max_seconds must be a positive number"):
            llm.learn(seconds)
    without_learning(deep, drafter, {"learn_disk_gb": 1})
    assert warnings(caplog) == ["learn_disk_gb has no effect without learn_dir."]


def test_a_disk_that_is_full_at_the_start_does_not_stop_serving(
    deep, drafter, folder, tmp_path, monkeypatch, caplog
):
    def no_space(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "touch", no_space)
    assert drafts(traffic.start(deep, drafter, tmp_path / "new")) == drafts(without_learning(deep, drafter))
    assert len(warnings(caplog)) == 1 and "is full" in caplog.text
    assert traffic.readings(traffic.start(deep, drafter, folder))["drafter_version"] == 1


def test_a_dropped_llm_leaves_no_thread_and_no_old_weights(deep, drafter, folder):
    def threads():
        gc.collect()
        return {x for x in threading.enumerate() if x.name.startswith(("specjax-capture", "specjax-store"))}

    before, llm = threads(), traffic.start(deep, drafter, folder)
    traffic.serve(llm, 40)
    old = weakref.ref(llm._loaded.models.drafter.fc.weight.get_value().data)
    LearnFolder(folder).choose(0)
    llm._learner.follow(llm._driver.on_each)
    assert threads() - before and old() is None
    del llm
    wait_for(lambda: not threads() - before)


def test_train_reads_a_copy_of_the_folder_and_says_what_its_work_holds(deep, drafter, folder, tmp_path, run):
    flags = "--traffic", folder, "--steps", 40, "--anchors", 24, "--json"
    arguments = "train", deep, *flags, "--method", "dflash", "--drafter-config", '{"num_hidden_layers": 1}'
    done = run(*arguments, "--out", out := tmp_path / "out")
    assert f"{out / 'work'} holds the prompts and their answers. Do not publish" in done.err
    assert "learned from a server's traffic" in (out / "README.md").read_text()
    fresh, old = (traffic.serve(without_learning(deep, x), 16, 1, temperature=0) for x in (out, drafter))
    assert traffic.accepted_length(fresh) > traffic.accepted_length(old) + 0.05

    assert "has the taps" in run(*arguments, "--out", tmp_path / "a", "--taps", "1,2", status=2).err
    other = "train", tiny.save_model(tmp_path / "small"), *arguments[2:], "--out", tmp_path / "b"
    assert f"has the traffic of {deep}" in run(*other, status=2).err
    assert "nothing to train on" in run("train", deep, "--method", "mtp", "--out", tmp_path, status=2).err
    shutil.rmtree(folder / "answers")  # A run resumes from its own copy.
    assert run(*arguments, "--out", out).out == done.out
    assert "too few answers" in run(*arguments, "--out", tmp_path / "c", status=2).err


def test_commands_that_measure_leave_the_folder_alone(target, tmp_path, run, caplog):
    drafter = published.save(CASE, tmp_path / "drafter", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    config = json.dumps({"model": str(drafter), "learn_dir": str(tmp_path / "dir")})
    run("generate", target, "Hello", "--max-tokens", 8, "--speculative-config", config)
    assert "ignores learn_dir" in caplog.text and not (tmp_path / "dir").exists()
    assert "learning" in run("inspect", target, "--device", "mi300x", "--speculative-config", config).out
