"""Running a batch: checking its input, loading the model, and keeping the engine supplied with requests."""

from __future__ import annotations

import asyncio
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import prometheus_client

from specjax.config import EngineConfig
from specjax.errors import GenerationError, InputError
from specjax_serving.batch.input_file import InputFile, Line
from specjax_serving.batch.output_file import OutputFile
from specjax_serving.errors import Failure, as_failure
from specjax_serving.http_api.routes import ROUTES
from specjax_serving.metrics import describe_interval
from specjax_serving.model import Model
from specjax_serving.service import Service
from specjax_serving.settings import MAX_ID_LENGTH, ServerConfig, join_address

_LEAST_IN_FLIGHT = 64


@dataclass(frozen=True)
class BatchConfig:
    """The settings of `specjax run-batch` that `specjax serve` lacks."""

    input_file: Path
    output_file: Path
    output_tmp_dir: Path | None = None
    max_inflight: int | None = None
    enable_metrics: bool = False


def run_batch(engine_config: EngineConfig, config: ServerConfig, batch: BatchConfig) -> None:
    """Answer each request of the input that the output has no result for."""
    source, target = batch.input_file, batch.output_file
    if source.exists() and target.exists() and target.samefile(source):
        raise InputError(f"The results would overwrite the input, {source}. Give another --output-file.")
    names = config.served_model_name or [engine_config.model]
    # The runner limits the requests in flight itself, so the queue need never refuse one.
    config = config.model_copy(update={"served_model_name": names, "max_num_queued_reqs": sys.maxsize})
    with (
        InputFile.open(source, config, batch.output_tmp_dir) as lines,
        OutputFile.open(target, names[0]) as output,
    ):
        requests, valid, total = _check(lines)
        output.resume(requests)
        if output.results:
            _say(f"{target} already has the results of {len(output.results)} of the {total} requests.")
        if len(valid) < total:
            for line in lines:
                if line.failure and line.number not in output.results:
                    output.add(line, line.failure)
        if count := len(valid - output.results.keys()):
            _say(f"Loading {engine_config.model}, for {count} requests.")
            missing = (line for line in lines if line.number not in output.results)
            asyncio.run(_run(Model(engine_config, config), config, batch, missing, output, total))
        output.finish()
    _say(f"{target} has the results of all {total} requests.")
    if output.failures:
        _say(f"{output.failures} of them are errors, such as {output.first_failure}")


def _check(lines: InputFile) -> tuple[dict[str, int], set[int], int]:
    """Read the whole input, and raise an error if it cannot be run.

    Returns:
        The number of each request's line by its digest, the numbers of the valid lines, and the count of all.
    """
    requests: dict[str, int] = {}
    numbers: dict[str | int, int] = {}
    valid, total, first = set(), 0, ""
    for line in lines:
        if line.custom_id is not None and numbers.setdefault(line.custom_id, line.number) != line.number:
            raise InputError(
                f"Lines {numbers[line.custom_id]} and {line.number} of {lines.path} both have the custom_id "
                f"{line.custom_id!r:.80}. Give each request its own."
            )
        total += 1
        if line.digest:
            requests[line.digest] = line.number
        if line.failure:
            first = first or f" Line {line.number}: {line.failure}"
        else:
            valid.add(line.number)
    if not valid:
        raise InputError(
            f"{lines.path} has no request that can run.{first} A batch file has a JSON object on each line, "
            "with a custom_id, a method, a url and a body."
        )
    if first:
        _say(f"{total - len(valid)} of the lines of {lines.path} cannot run, and will get errors.{first}")
    return requests, valid, total


async def _run(
    model: Model,
    config: ServerConfig,
    batch: BatchConfig,
    lines: Iterator[Line],
    output: OutputFile,
    total: int,
) -> None:
    service = Service(config)
    if batch.enable_metrics:
        _serve_metrics(service)
    service.start(model)

    async def work() -> None:
        for line in lines:
            outcome = await _answer(service, line)
            if isinstance(outcome, Failure) and service.faulted.is_set():
                raise GenerationError(
                    f"The engine has failed. {output.path} keeps its {len(output.results)} results. Run the "
                    "same command again to go on."
                )
            output.add(line, outcome)
            await asyncio.sleep(0)  # Otherwise a long run of refused requests would hold up the others.

    # With twice as many requests as slots, one is always ready to take a slot that comes free.
    slots = len(model.engines) * model.loaded.layout.num_slots
    count = min(batch.max_inflight or max(2 * slots, _LEAST_IN_FLIGHT), total)
    try:
        async with asyncio.TaskGroup() as group:
            monitor = group.create_task(_monitor(service, output, total))
            await asyncio.wait([group.create_task(work()) for _ in range(count)])
            monitor.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        service.replicas.stop()
        service.stop_learning()


async def _answer(service: Service, line: Line) -> dict[str, Any] | Failure:
    """Return the reply that the HTTP route would give, or the reason that there is none."""
    try:
        request_id = (line.body.request_id or uuid.uuid4().hex)[:MAX_ID_LENGTH]
        query, reply = ROUTES[line.url].prepare(service, line.body, request_id)
        async with service.generate(query) as generation:
            return await service.in_thread(reply.whole, generation, await generation.whole())
    except Exception as error:
        return as_failure(error)


async def _monitor(service: Service, output: OutputFile, total: int) -> None:
    """At each interval, report the progress, flush the results to disk, and look for a hung engine."""
    config, before = service.config, service.metrics.snapshot()
    while True:
        await asyncio.sleep(config.log_stats_interval)
        now = service.metrics.snapshot()
        progress = f"{len(output.results)} of {total} done, {output.failures} with errors."
        statistics = None if config.disable_log_stats else describe_interval(before, now)
        _say(f"{progress} {statistics}" if statistics else progress)
        before = now
        await service.in_thread(output.sync)
        service.disable_hung_replicas()


def _serve_metrics(service: Service) -> None:
    """Serve Prometheus metrics on a thread, until the process ends."""
    host, port = service.config.host, service.config.port
    try:
        server, _ = prometheus_client.start_http_server(port, host, service.metrics.registry)
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {join_address(host, port)}: {error.strerror}. Change --host or --port."
        ) from None
    _say(f"Metrics are on http://{join_address(host, server.server_port)}/metrics.")


def _say(message: str) -> None:
    with suppress(OSError):  # A log that is full or closed must not stop the batch.
        print(message, file=sys.stderr)
