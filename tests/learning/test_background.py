"""A server that learns while it serves, and the pace of its trainer."""

import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import published
import pytest
import traffic
from served import Server, wait_for

import specjax
from specjax.learning import learner, process, store
from specjax.learning.background import is_due
from specjax.learning.process import Job, Pace, run_child

FEW_PROGRAMS = "from specjax.engine import programs; programs._buckets = lambda first, last, growth: [last]\n"


@pytest.fixture
def start(deep, tmp_path):
    drafter = published.save("speculators-eagle3", tmp_path / "drafter")

    def build(**spec):
        config = json.dumps({"model": str(drafter), "learn_dir": str(tmp_path / "dir"), **spec})
        sizes = [f"--{name}={value}" for name, value in traffic.SIZES.items()]
        return Server(deep, *sizes, "--speculative-config", config, prelude=FEW_PROGRAMS)

    return build


def complete(server, seed, **fields):
    """The replies to eight prompts."""
    body = {"prompt": traffic.prompts(8, seed), "max_tokens": traffic.REPLY_LENGTH, "temperature": 0.5}
    body |= {"seed": seed, "ignore_eos": True, "return_token_ids": True, **fields}
    status, _, reply = server.request("/v1/completions", body)
    assert status == 200, reply
    return [choice["token_ids"] for choice in reply["choices"]]


def trainers(server):
    return psutil.Process(server.process.pid).children()


def warnings(server):
    """All but the one that a random drafter earns."""
    return re.findall("(?:WARNING|ERROR) (?!Only ).*", server.log)


def is_gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_learns_under_load_swaps_and_follows_its_operator(deep, start, tmp_path, run, one_bucket):
    plain, enough = specjax.LLM(deep, **traffic.SIZES), threading.Event()
    expected = [
        [x.outputs[0].token_ids for x in plain.generate(traffic.prompts(8, seed), traffic.params(seed))]
        for seed in range(40)
    ]
    with start(learn_time_share=0.8) as server, ThreadPoolExecutor(2) as pool:
        compiled = server.until().metrics()["specjax:executables_total"]
        traffic.set_rate(tmp_path / "dir")

        def load(first):
            while not enough.is_set():
                for seed in range(first, 40, 2):
                    assert complete(server, seed) == expected[seed]

        def version():
            for job in jobs:
                assert not job.done(), job.exception()
            return server.metrics()["specjax:learn_drafter_version"]

        jobs = [pool.submit(load, first) for first in range(2)]
        try:
            wait_for(lambda: version() > 0 and "Swapped to version 1" in server.log, 600)
            values = server.metrics()
            run("learned", tmp_path / "dir", "--use", "original")
            wait_for(lambda: version() == 0 and not trainers(server))
        finally:
            enough.set()
        for job in jobs:
            job.result()
        before, after = (values[f"specjax:learn_accepted_length_{when}"] for when in ("before", "after"))
        assert after > before and f"went from {before:.2f} to {after:.2f}" in server.log
        assert values["specjax:learn_swaps_total"] == 1 and not warnings(server)
        assert server.metrics()["specjax:executables_total"] == compiled

        dashboard = (Path(__file__).parents[2] / "examples/serving/grafana.json").read_text()
        used = set(re.findall(r"specjax:learn_\w+", dashboard))
        assert len(used) > 5 and used <= values.keys()


def test_a_killed_server_takes_its_stopped_trainer_along_and_the_next_one_starts(start, tmp_path, run):
    with start(learn_time_share=0) as server, ThreadPoolExecutor(2) as pool:
        server.until()
        with start() as second:
            assert second.process.wait(200) == 2 and "is in use by another server" in second.log

        def load(first):
            for seed in range(first, 10**6, 2):
                complete(server, seed)

        for first in range(2):
            pool.submit(load, first)
        try:
            [child] = wait_for(lambda: trainers(server), 300)
            wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        finally:
            server.process.kill()
        wait_for(lambda: is_gone(child))

    def count():
        report = json.loads(run("learned", tmp_path / "dir", "--json").out)
        return report["answers"] + report["held_out"]

    before = count()
    with start() as server:
        complete(server.until(), 0, cache_salt="tenant")
        complete(server, 1)
        [child] = wait_for(lambda: trainers(server))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0 and not warnings(server)
        wait_for(lambda: is_gone(child))
    assert before >= 200 and count() == before + 8


def test_an_attempt_is_due_after_enough_new_answers_or_when_they_fill_the_store(
    deep, tmp_path, one_bucket, monkeypatch
):
    def due_after(llm, count, seed):
        traffic.serve(llm, count, seed)
        traffic.stored(llm)
        return is_due(llm._learner)

    monkeypatch.setattr(learner, "run_child", lambda *_: process.Outcome(before=2, after=2))
    monkeypatch.setattr(store, "_PERIOD_SECONDS", 0)
    drafter = published.save("speculators-eagle3", tmp_path / "drafter")
    llm = traffic.start(deep, drafter, tmp_path / "roomy")
    assert [due_after(llm, 130, seed) for seed in range(2)] == [False, True]
    assert not llm.learn().swapped
    del llm  # The count of new answers, and the longer wait after a refusal, outlast a restart.
    llm = traffic.start(deep, drafter, tmp_path / "roomy")
    assert [due_after(llm, 260, seed) for seed in range(2, 4)] == [False, True]

    llm = traffic.start(deep, drafter, tmp_path / "small", {"learn_disk_gb": 0.0025})
    assert [due_after(llm, 80, seed) for seed in range(2)] == [False, True]
    assert len(traffic.stored(llm)) < 200 and not llm.learn().swapped
    (tmp_path / "small/state.json").unlink()  # As if the disk had been too full to write it.
    llm._learner.follow(llm._driver.on_each)
    assert not is_due(llm._learner)
    assert [due_after(llm, 100, seed) for seed in range(2, 4)] == [False, True]


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_a_trainer_gets_its_share_of_busy_time_and_all_idle_time(share):
    def share_of(pattern):
        ticks, running, ran = iter(pattern), True, 0
        pace = Pace(lambda: next(ticks), share)
        for _ in pattern:
            ran += (running := pace.may_run(0.02, running))
        return ran / len(pattern)

    assert share_of([True] * 1000) == pytest.approx(share, abs=0.01)
    assert share_of([True, True, False] * 400) == pytest.approx(share, abs=0.01)
    assert share_of([False] * 1000) > 0.99
    # Idle time earns nothing that could be spent under load.
    assert share_of([False] * 500 + [True] * 500) == pytest.approx((1 + share) / 2, abs=0.01)


def test_a_noisy_trainer_is_stopped_continued_and_heard(monkeypatch, tmp_path):
    code = f"""import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
print("noise" * 100000, flush=True)
signal.sigwait([signal.SIGCONT])
print({process.OUTCOME_MARK!r} + '{{"steps": 7}}')"""
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-c", code])
    fields = dict.fromkeys(["base", "deadline", "device"])
    job = Job(engine={}, training=[], held_out=[], out=tmp_path, rate_factor=1, **fields)
    assert run_child(job, Pace(lambda: True, 0.5), lambda: False).steps == 7
