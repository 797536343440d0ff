"""`LLM.astream`, the generator for asyncio programs."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

import specjax
from specjax import InputError, SamplingParams

SHORT = SamplingParams(temperature=0, max_tokens=6)
LONG = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
PATIENCE = 120


@pytest.fixture
def llm(target):
    """An engine whose steps no thread of its own has taken over yet, unlike one that has streamed."""
    return specjax.LLM(target, dtype="float32", max_num_seqs=4, max_num_batched_tokens=32)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def collect(deltas):
    return [delta async for delta in deltas]


def gauge(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def ration_steps(llm):
    """Make each step that has work wait for a permit from the semaphore that this returns."""
    permits, engine = threading.Semaphore(0), llm._engine
    step = engine.step
    engine.step = lambda: (not engine.busy or permits.acquire(timeout=PATIENCE)) and step()
    return permits


def test_hundreds_of_streams_share_batches_and_one_thread(llm, llms):
    prompts = [tiny.random_tokens(3, seed) for seed in range(200)]
    expected = [result.outputs[0] for result in llms().generate(prompts, SHORT)]
    gate, step, steps = threading.Event(), llm._engine.step, []
    llm._engine.step = lambda: gate.wait(PATIENCE) and steps.append(step())

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        streams = asyncio.gather(*(collect(llm.astream(prompt, SHORT)) for prompt in prompts))
        # The loop runs on, and takes in every request, while the engine is held in its first step.
        worker = (await asyncio.to_thread(llm._driver.threaded))._replicas.workers[0]
        await until(lambda: worker.load.waiting == len(prompts))
        gate.set()
        return await streams

    streams = run(main())
    assert [deltas[-1].completion for deltas in streams] == expected
    assert ["".join(delta.text for delta in deltas) for deltas in streams] == [done.text for done in expected]
    assert len(steps) < sum(len(done.token_ids) for done in expected) / 2


def test_streams_mix_with_calls_that_began_before_and_after(llm, llms):
    sampled = SamplingParams(n=2, seed=1, max_tokens=8)
    expected, [samples] = tiny.complete(llms(), [5], LONG), llms().generate([6], sampled)
    paused, dropped = llm.stream([5], LONG), llm.stream([7], LONG)
    next(paused), next(dropped)

    async def main():
        blocking = asyncio.ensure_future(asyncio.to_thread(tiny.complete, llm, [5], LONG))
        await until(lambda: blocking.done() or gauge(llm, "num_requests_running") == 3)
        deltas = await collect(llm.astream([6], sampled))
        dropped.close()
        assert await blocking == expected
        return sorted((delta.completion for delta in deltas if delta.completion), key=lambda done: done.index)

    assert run(main()) == samples.outputs
    assert list(paused)[-1].completion == expected
    assert llm.reset_prefix_cache() and tiny.complete(llm, [5], LONG) == expected
    assert run(collect(llm.astream([5], LONG)))[-1].completion == expected  # This is a second event loop.


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_leaving_a_stream_aborts_its_request(llm, how):
    permits = ration_steps(llm)

    async def main():
        deltas = llm.astream([5], LONG)
        permits.release(2)
        await anext(deltas)
        assert gauge(llm, "num_requests_running") == 1
        if how == "cancel":
            task = asyncio.ensure_future(collect(deltas))
            await asyncio.sleep(0)
            task.cancel()
        elif how == "close":
            await deltas.aclose()
        else:
            del deltas
        await until(lambda: any(m.value for m in llm.get_metrics() if "abort" in m.labels.values()))
        permits.release(3)  # These are far too few to finish the reply.
        await until(lambda: not gauge(llm, "num_requests_running") and not gauge(llm, "kv_cache_usage_perc"))

    run(main())


def test_errors_reach_their_own_stream_and_the_engine_goes_on(llm, monkeypatch):
    def fail(*_):
        raise RuntimeError("The device is lost.")

    with pytest.raises(InputError, match="token id 999"):
        run(collect(llm.astream([999], SHORT)))
    expected = run(collect(llm.astream([5], SHORT)))[-1].completion
    launch, faults = llm._engine.runner.run, iter([fail])
    monkeypatch.setattr(llm._engine.runner, "run", lambda *args: next(faults, launch)(*args))
    with pytest.raises(RuntimeError, match="device is lost"):
        run(collect(llm.astream([5], SHORT)))
    assert run(collect(llm.astream([5], SHORT)))[-1].completion == expected


def test_the_thread_ends_with_its_llm(target):
    llm = specjax.LLM(target, dtype="float32", max_num_seqs=4, max_num_batched_tokens=32)
    run(collect(llm.astream([5], SHORT)))
    thread = llm._driver.threaded()._replicas.workers[0]._thread
    del llm
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()
