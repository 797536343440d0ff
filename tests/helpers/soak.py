"""Many unruly clients against a server whose cache is too small for them.

    python tests/helpers/soak.py SECONDS MODEL [--dtype D | --quantization Q] [other flags of specjax serve]

Every reply must be what the offline engine gives without a drafter.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import statistics
import time

import aiohttp
import grpc
from random_load import FAILING
from served import Server, wait_for
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

import specjax
from specjax_serving.client import build_request
from specjax_serving.v1.inference_pb2_grpc import InferenceStub

CLIENTS = 200
FLAGS = "--max-model-len 160 --num-gpu-blocks-override 40 --max-num-queued-reqs 180 --stall-timeout 5"
BAD_BODIES = [b"{", b"[]", b"\xff\xfe\xfd", b'{"prompt": [-1]}', b'{"prompt": "a", "n": 999}', b"[" * 10_000]
BAD_SAMPLING = [{"top_p": 7}, {"temperature": float("nan")}, {"stop": [""]}, {"logit_bias": {2**31: 1}}]
AMBIGUOUS = {"grammar": "start: s\ns: s s | /./"}
CHAT = [{"role": "developer", "content": "Answer in Welsh."}, {"role": "user", "content": "Hi 🦊"}]
CHAT_SAMPLING = {"temperature": 0, "max_tokens": 12}


def make_cases(model, settings):
    """Prompts that share their beginnings, each with its sampling and its right answer. And CHAT's."""
    llm, dice = specjax.LLM(model, max_model_len=160, **settings), random.Random(0)
    stems = [[dice.randrange(20, 250) for _ in range(48)] for _ in range(6)]
    cases = []
    for seed in range(60):
        prompt = dice.choice(stems)[: dice.randrange(48)] + [
            dice.randrange(20, 250) for _ in range(1 + seed % 9)
        ]
        sampling = {
            "seed": seed,
            "max_tokens": dice.randrange(1, 64),
            "temperature": dice.choice([0.0, 0.7, 1.0]),
        }
        sampling |= {"top_k": 0, "top_p": 1.0, "skip_special_tokens": True}
        sampling |= dice.choice([{}, {}, {"stop": ["e ", "ab"]}, {"presence_penalty": 0.5}, {"logprobs": 3}])
        cases.append((prompt, sampling))
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in cases]
    results = llm.generate(prompts, [specjax.SamplingParams(**sampling) for _, sampling in cases])
    [chat] = llm.chat(CHAT, specjax.SamplingParams(**CHAT_SAMPLING))
    return [(*case, result.outputs[0]) for case, result in zip(cases, results, strict=True)], chat


class Clients:
    def __init__(self, server, session, channel, chat):
        self.server, self.right_chat = server, chat
        self.url, self.session = f"{server.http}/v1/completions", session
        self.ours, self.vllms = InferenceStub(channel), vllm_engine_pb2_grpc.VllmEngineStub(channel)

    async def grpc_unary(self, dice, prompt, sampling, right):
        cap = dice.choice([None, 0, 1])
        [done] = (
            await self.ours.Generate(build_request(prompt, **sampling, max_speculative_tokens=cap))
        ).outputs
        assert (done.text, list(done.token_ids)) == (right.text, right.token_ids)

    async def grpc_stream(self, dice, prompt, sampling, right):
        pause, pieces = dice.choice([0, 0, 0.2]), []
        async for response in self.ours.GenerateStream(build_request(prompt, **sampling)):
            pieces += response.outputs
            await asyncio.sleep(pause)
        assert "".join(piece.text for piece in pieces) == right.text and pieces[-1].finish_reason

    async def vllm_stream(self, dice, prompt, sampling, right):
        request = vllm_engine_pb2.GenerateRequest(
            tokenized={"input_ids": prompt}, sampling_params=sampling, stream=True
        )
        replies = [reply async for reply in self.vllms.Generate(request)]
        assert [token for reply in replies for token in reply.chunk.token_ids] == right.token_ids
        assert replies[-1].complete.finish_reason == right.finish_reason

    async def http_unary(self, dice, prompt, sampling, right):
        async with self.session.post(
            self.url, json={"prompt": prompt, **sampling}, raise_for_status=True
        ) as response:
            [done] = (await response.json())["choices"]
        assert (done["text"], done["finish_reason"]) == (right.text, right.finish_reason)

    async def http_stream(self, dice, prompt, sampling, right):
        body, pause, lines = {"prompt": prompt, "stream": True, **sampling}, dice.choice([0, 0, 0.1]), []
        if not sampling["temperature"]:  # This is greedy too.
            body |= {"temperature": 1, "top_p": 1e-60}
        async with self.session.post(self.url, json=body, raise_for_status=True) as response:
            async for line in response.content:
                lines += line.split(b"data: ", 1)[1:]
                await asyncio.sleep(pause)
        assert lines.pop() == b"[DONE]\n"
        assert "".join(json.loads(line)["choices"][0]["text"] for line in lines) == right.text

    async def chat(self, dice, *case):
        body = {"messages": CHAT, "return_prompt_text": True, "logprobs": True, **CHAT_SAMPLING}
        url = f"{self.server.http}/v1/chat/completions"
        async with self.session.post(url, json=body, raise_for_status=True) as response:
            reply = await response.json()
        assert "Welsh" in reply["prompt_text"]
        assert reply["choices"][0]["message"]["content"] == self.right_chat.outputs[0].text

    async def failing_grammar(self, dice, prompt, *rest):
        """The ambiguous one may end by itself, before its budget does."""
        grammar = AMBIGUOUS if dice.random() < 0.02 else dice.choice(FAILING)
        body = {"prompt": prompt, "structured_outputs": grammar, "max_tokens": 100}
        async with self.session.post(self.url, json=body) as response:
            if response.status == 503:
                response.raise_for_status()
            assert (response.status, "grammar" in await response.text()) == (400, True) or (
                response.status == 200 and grammar is AMBIGUOUS
            )

    async def silent(self, dice, *case):
        reader, writer = await asyncio.open_connection(*self.server.http.split("//")[1].split(":"))
        writer.write(dice.choice([b"", b"POST /v1/completions HTTP/1.1\r\nHost"]))
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""

    async def never_read(self, dice, prompt, sampling, right):
        call = self.ours.GenerateStream(build_request(prompt, **sampling))
        await asyncio.sleep(dice.uniform(0, 8))
        call.cancel()

    async def bad_http(self, dice, *case):
        async with self.session.post(self.url, data=dice.choice(BAD_BODIES)) as response:
            if response.status == 503:
                response.raise_for_status()
            assert response.status == 400

    async def bad_grpc(self, dice, prompt, *rest):
        call = self.ours.Generate(build_request(prompt, **dice.choice(BAD_SAMPLING)))
        if await call.code() != grpc.StatusCode.INVALID_ARGUMENT:
            await call
            raise AssertionError("A bad request was answered.")


async def storm(server, cases, chat, seconds):
    outcomes, memory, end = collections.Counter(), [], time.monotonic() + seconds
    kinds = [name for name in vars(Clients) if not name.startswith("_")]

    def goes_on():
        """A slow machine takes longer, so that it too sees several of each kind."""
        return time.monotonic() < end or min(outcomes[kind] for kind in (*kinds, "cancelled")) <= 5

    async def client(dice, clients):
        while goes_on():
            kind = dice.choice(kinds)
            # A fifth give up at a random moment. The rest must end, so their limit is a failure.
            impatient = dice.random() < 0.2
            try:
                async with asyncio.timeout(10 ** dice.uniform(-3, 1.3) if impatient else 600):
                    await getattr(clients, kind)(dice, *dice.choice(cases))
                outcomes[kind] += 1
            except TimeoutError:
                assert impatient, f"{kind} hung"
                outcomes["cancelled"] += 1
            except (aiohttp.ClientResponseError, grpc.aio.AioRpcError) as error:
                assert getattr(error, "status", None) == 503 or "queue is full" in str(error), error
                outcomes["queue full"] += 1
                await asyncio.sleep(0.5)

    async def watch():
        while goes_on():
            await asyncio.sleep(seconds / 60)
            memory.append((await asyncio.to_thread(server.metrics))["process_resident_memory_bytes"] / 2**20)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
        grpc.aio.insecure_channel(server.address) as channel,
    ):
        clients = Clients(server, session, channel, chat)
        await asyncio.gather(watch(), *(client(random.Random(seed), clients) for seed in range(CLIENTS)))
    return outcomes, memory


def soak(seconds, model, flags, timed=False, **settings):
    cases, chat = make_cases(model, settings)
    shared = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with Server(model, *FLAGS.split(), *shared, *flags, timed=timed) as server:
        before = server.until().metrics()
        outcomes, memory = asyncio.run(storm(server, cases, chat, seconds))
        wait_for(server.is_idle, 10)
        after = server.metrics()
        third = len(memory) // 3
        report = {
            **outcomes,
            "preemptions": after["vllm:num_preemptions_total"],
            "aborts": after["vllm:request_success_total abort"],
            "tokens": after["vllm:generation_tokens_total"],
            "accepted drafts": after["vllm:spec_decode_num_accepted_tokens_total"],
            "MiB, by thirds": [
                round(statistics.median(memory[i * third : (i + 1) * third]), 1) for i in range(3)
            ],
        }
        print(json.dumps(report))
        assert after["specjax:executables_total"] == before["specjax:executables_total"] > 0
        assert report["preemptions"] and report["aborts"] and after["vllm:prefix_cache_hits_total"]
        # A run of seconds is still filling its caches, and catches only a gross leak.
        assert report["MiB, by thirds"][2] < (1.03 if seconds >= 300 else 1.5) * report["MiB, by thirds"][1]
        assert "ERROR" not in server.log and "Traceback" not in server.log
        server.process.terminate()
        assert server.process.wait(5) == 0  # A request that had leaked would hold up the drain.
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("seconds", type=float)
    parser.add_argument("model")
    for name in ("--dtype", "--quantization"):
        parser.add_argument(name, default=argparse.SUPPRESS)
    known, flags = parser.parse_known_args()
    soak(flags=flags, timed=True, **vars(known))
