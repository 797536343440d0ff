"""Replicas: who gets a request, and that none waits for another."""

import asyncio
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tiny
from served import Server, wait_for
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc

import specjax
from specjax import SamplingParams

SHORT = SamplingParams(temperature=0, max_tokens=6)
SIZES = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def llm(target):
    llm = specjax.LLM(target, data_parallel_size=2, **SIZES)
    llm.warm_up()
    return llm


@pytest.fixture
def engines(llm):
    llm.reset_prefix_cache()
    return [worker.engine for worker in llm._driver._replicas.workers]


def test_a_request_follows_its_prefix_while_there_is_room(llm, engines, monkeypatch):
    assert len({engine.runner.state.cache.length.devices().pop() for engine in engines}) == 2
    replicas, prompt = llm._driver._replicas, tiny.random_tokens(40)
    first = engines[0].prepare(prompt, SHORT)
    replicas.submit(first, rank=1)
    llm._driver.wait(lambda: first.finished)
    assert llm.generate(tiny.ids(prompt), SHORT)[0].num_cached_tokens == 32

    gate = threading.Event()
    for worker in replicas.workers:
        worker.call(gate.wait)
    requests = [engines[0].prepare(prompt, SHORT) for _ in range(6)]
    ranks = [replicas.submit(request) for request in requests]
    gate.set()
    assert ranks == [1, 1, 1, 1, 0, 1]
    llm._driver.wait(lambda: all(request.finished for request in requests))
    assert {tuple(request.samples[0].tokens) for request in requests} == {tuple(first.samples[0].tokens)}


def test_async_streams_and_the_metrics_cover_every_replica(llm, engines):
    prompts = [tiny.random_tokens(5, seed) for seed in range(16)]

    def counts():
        [total] = (metric.value for metric in llm.get_metrics() if metric.name == "vllm:prompt_tokens")
        return total, *(engine.totals.prompt_tokens for engine in engines)

    async def answer(prompt):
        return [delta async for delta in llm.astream(prompt, SHORT)][-1].completion

    async def main():
        return await asyncio.gather(*map(answer, prompts))

    before, replies, after = counts(), asyncio.run(main()), counts()
    total, *shares = (new - old for old, new in zip(before, after, strict=True))
    assert total == 80 and all(shares)
    assert replies == [result.outputs[0] for result in llm.generate(prompts, SHORT)]


def test_no_replica_waits_for_anothers_prefill(llm, engines, monkeypatch):
    began, gate, launch = threading.Event(), threading.Event(), engines[0].runner.run
    monkeypatch.setattr(
        engines[0].runner, "run", lambda *args: began.set() or (gate.wait(60) and launch(*args))
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(tiny.complete, llm, tiny.random_tokens(100), SHORT)
        assert began.wait(30)
        assert len([delta for delta in llm.stream(tiny.ids([5]), SHORT)]) == 6 and not slow.done()
        gate.set()
        assert slow.result().finish_reason == "length"


def test_a_fault_reaches_the_caller_and_the_replica_recovers(llm, engines, monkeypatch):
    expected = tiny.complete(llm, [5], SHORT)
    calls, launch = itertools.count(), engines[0].runner.run
    monkeypatch.setattr(engines[0].runner, "run", lambda *args: launch(*args) if next(calls) else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.complete(llm, [5], SHORT)
    assert tiny.complete(llm, [5], SHORT) == expected
    llm.reset_prefix_cache()  # It waits for both replicas.
    assert next(calls) > 1 and not llm._driver._replicas.workers[0].broken


def test_a_fault_spares_the_other_replicas_callers(llm, engines, monkeypatch):
    began, gate, launch = threading.Event(), threading.Event(), engines[0].runner.run
    expected = tiny.complete(llm, [5], SHORT)
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(
            engines[0].runner, "run", lambda *args: began.set() or (gate.wait(60) and launch(*args))
        )
        patch.setattr(engines[1].runner, "run", lambda *args: 1 / 0)
        bystander = pool.submit(tiny.complete, llm, [5], SHORT)
        assert began.wait(30)
        with pytest.raises(ZeroDivisionError):
            tiny.complete(llm, [6], SHORT)
        gate.set()
        assert bystander.result() == expected
        # It fails its trial too, so it gets no more requests.
        broken = llm._driver._replicas.workers[1]
        wait_for(lambda: broken.broken)
        assert [result.outputs[0] for result in llm.generate([tiny.ids([5])] * 3, SHORT)] == [expected] * 3
        broken.broken = False


def test_a_server_goes_on_with_the_replica_that_is_left(target, tmp_path):
    second_fails = f"""
import os
from specjax.engine import runner
def run(self, *args, works=runner.Runner.run):
    if os.path.exists("{tmp_path}/fail") and self.state.cache.length.devices().pop().id == 1:
        raise RuntimeError("the device is lost")
    return works(self, *args)
runner.Runner.run = run
"""
    flags = [f"--{name}={value}" for name, value in SIZES.items()]
    with (
        Server(target, "-dp", 2, *flags, prelude=second_fails) as server,
        server.until().channel() as channel,
    ):

        def ask(**rank):
            sampling = {"max_tokens": 2, "ignore_eos": True}
            request = vllm.GenerateRequest(text="Hi", sampling_params=sampling, **rank)
            return next(vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request)).complete.output_ids

        (tmp_path / "fail").touch()
        with pytest.raises(grpc.RpcError, match="engine failed during this request"):
            ask(data_parallel_rank=1)
        server.until("Replica 1 is out of service")
        assert len(ask()) == len(ask(data_parallel_rank=0)) == 2
        with pytest.raises(grpc.RpcError, match="Replica 1 has failed"):
            ask(data_parallel_rank=1)


def test_the_threads_end_with_the_llm(target):
    before = threading.active_count()
    llm = specjax.LLM(target, data_parallel_size=3, **SIZES)
    assert threading.active_count() == before + 3
    del llm
    gc.collect()
    wait_for(lambda: threading.active_count() == before, 5)


@pytest.mark.slow
def test_smollm2_on_two_times_three_devices_through_grpc():
    drafter = Path(__file__).parents[2] / "examples" / "drafters" / "smollm2-135m-eagle3"
    prompts, options = (
        ["What is the capital of France?", "Write a haiku."],
        {"max_tokens": 16, "seed": 0, "temperature": 0.7},
    )
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 4}
    sizes["speculative_config"] = '{"num_speculative_tokens": 3}'
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    with Server(drafter, "-tp", 3, "-dp", 2, *flags) as server, ThreadPoolExecutor() as pool:
        right = specjax.generate(drafter, prompts, **sizes, **options)
        client = server.until().client()
        replies = list(pool.map(lambda prompt: client.generate(prompt, **options).outputs[0], prompts))
        assert [(reply.token_ids, reply.speculation.num_accepted_tokens) for reply in replies] == [
            (done.token_ids, done.stats.num_accepted_tokens) for done in right
        ]
        assert "Paris" in replies[0].text
        with server.channel() as channel:
            stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
            assert [load.dp_rank for load in stub.GetLoads(vllm.GetLoadsRequest()).loads] == [0, 1]
            request = vllm.GenerateRequest(text="Hi", sampling_params={"max_tokens": 2}, data_parallel_rank=1)
            assert len(next(stub.Generate(request)).complete.output_ids) == 2
            request.data_parallel_rank = 2
            with pytest.raises(grpc.RpcError, match="from 0 to 1"):
                next(stub.Generate(request))
        assert server.metrics()["vllm:request_success_total length"] >= 2
