"""The server beside the offline engine, llama-server and vLLM, in turns, at several numbers of streams."""

import argparse
import asyncio
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from child_engine import vllm_environment
from common import MEDIUM, load, machine
from gguf_export import export

from specjax import SamplingParams
from specjax.bench.datasets import load_prompts
from specjax.bench.measure import run_jobs
from specjax.engine import Engine, encode_prompt
from specjax_kernels.cpu.library import thread_count
from specjax_serving.load import Endpoint, Job, Result, Timing, run_load

SLOTS, CONTEXT = 16, 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command: object, **variables: str) -> Iterator[str]:
    """A server's URL, once it is healthy."""
    port = free_port()
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet, env=variables | dict(os.environ)) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"This did not start: {' '.join(words)}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def offline(engine: Engine, jobs: Sequence[Job], streams: int) -> tuple[list[Timing], float]:
    tokenizer = engine.loaded.tokenizer
    encoded = [
        (encode_prompt(tokenizer, job.prompt, as_chat=True).token_ids, SamplingParams(**job.sampling))
        for job in jobs
    ]
    run = run_jobs(engine, encoded, streams)
    return [Timing(trace.start, trace.arrivals, len(trace.token_ids)) for trace in run.traces], run.seconds


async def stall(url: str, chunk: int) -> None:
    """The longest gap in one stream while a prompt of several chunks arrives."""
    steady = Job("Count.", {"max_tokens": 100, "ignore_eos": True, "temperature": 0})
    long = Job("one two " * (CONTEXT * 9 // 20), {"max_tokens": 1}, raw=True)
    stream = asyncio.create_task(run_load(Endpoint(url), [steady], 1))
    await asyncio.sleep(0.5)
    _, seconds = await run_load(Endpoint(url), [long], 1)
    chunks = (CONTEXT * 9 // 10) / chunk
    print(
        f"\nA prompt of {chunks:.1f} chunks took {1e3 * seconds:.0f} ms, {1e3 * seconds / chunks:.0f} ms a "
        f"chunk. The longest gap in another stream was {Result.of(*await stream).longest_gap_ms:.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--llama-server", help="The program, built for this machine.")
    parser.add_argument(
        "--vllm", metavar="PYTHON", help="That of an environment with vLLM. It runs bfloat16."
    )
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--drafter", help="For specjax. llama-server decodes plainly.")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--chunk", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    prompts = itertools.cycle(itertools.chain(*zip(*map(load_prompts, args.datasets), strict=False)))
    sizes = {
        "max_model_len": CONTEXT,
        "max_num_seqs": SLOTS,
        "max_num_batched_tokens": args.chunk,
        "quantization": "int8",
    }
    engine = Engine(load(args.model, speculative_config=args.drafter and {"model": args.drafter}, **sizes))
    engine.warm_up()
    grpc_port = free_port()
    ours = [
        *(
            sys.executable,
            "-m",
            "specjax",
            "serve",
            args.model,
            "--no-enable-prefix-caching",
            f"--grpc-port={grpc_port}",
        ),
        *(f"--{name}={value}" for name, value in sizes.items()),
        *(["--spec-model", args.drafter] if args.drafter else []),
    ]
    theirs = f"-np {SLOTS} -c {SLOTS * CONTEXT} -t {thread_count()} -fa on --no-cache-prompt --cache-ram 0"
    print(machine(engine.loaded))
    with ExitStack() as stack:
        urls = {
            "offline": "",
            "gRPC": f"grpc://127.0.0.1:{grpc_port}",
            "HTTP": stack.enter_context(running(*ours)),
        }
        if args.llama_server:
            command = args.llama_server, "-m", export(args.model, "Q8_0"), *theirs.split()
            urls["llama-server"] = stack.enter_context(running(*command))
        if args.vllm:
            flags = f"--max-model-len {CONTEXT} --max-num-seqs {SLOTS} --max-num-batched-tokens {args.chunk}"
            program = args.vllm, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry"
            variables = vllm_environment(args.vllm, server=True)
            server = running(
                *program, "--model", args.model, *flags.split(), "--no-enable-prefix-caching", **variables
            )
            urls["vLLM"] = stack.enter_context(server)

        def measure(name: str, jobs: list[Job], streams: int) -> tuple[list[Timing], float]:
            if name == "offline":
                return offline(engine, jobs, streams)
            timings, seconds = asyncio.run(run_load(Endpoint(urls[name]), jobs, streams))
            assert not any(timing.error for timing in timings), timings
            time.sleep(1.1 if name == "vLLM" else 0)  # Until its threads have stopped spinning.
            return timings, seconds

        for name in urls:
            measure(name, [Job("Hello", {"max_tokens": 8})], 1)
        print(
            "| Streams | | Tokens/s | Of offline | First token, ms (p99) | Per token, ms (p99) |", flush=True
        )
        for streams in args.streams:
            runs: dict[str, list[tuple[list[Timing], float]]] = {name: [] for name in urls}
            for turn in range(args.repeats * max(4 // streams, 1)):
                sampling = {"temperature": 0, "max_tokens": args.max_tokens}
                jobs = [Job(prompt, sampling) for prompt in itertools.islice(prompts, streams)]
                for name in list(urls)[:: -1 if turn % 2 else 1]:
                    runs[name].append(measure(name, jobs, streams))
            speeds = {name: [Result.of(*run).tokens_per_second for run in runs[name]] for name in urls}
            for name in urls:
                pooled = Result.of([timing for timings, _ in runs[name] for timing in timings], 1)
                latencies = filter(None, [pooled.time_to_first_token_ms, pooled.time_per_output_token_ms])
                ratios = [a / b for a, b in zip(speeds[name], speeds["offline"], strict=True)]
                cells = [
                    f"{statistics.median(speeds[name]):.1f}",
                    f"{statistics.fmean(ratios):.3f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.3f}",
                    *(f"{ms.median:.1f} ({ms.p99:.1f})" for ms in latencies),
                ]
                print(f"| {streams} | {name} | {' | '.join(cells)} |", flush=True)
        asyncio.run(stall(urls["gRPC"], args.chunk))


if __name__ == "__main__":
    main()
