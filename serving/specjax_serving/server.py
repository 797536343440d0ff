"""The server's life cycle: it opens its ports, loads the model, serves, and drains on a signal."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from typing import Any, NoReturn

from specjax.config import EngineConfig
from specjax_serving.errors import Unavailable, log
from specjax_serving.grpc_api.listener import GrpcListener
from specjax_serving.http_api.listener import HttpListener
from specjax_serving.metrics import describe_interval
from specjax_serving.model import Model
from specjax_serving.service import Service
from specjax_serving.settings import ServerConfig
from specjax_serving.sockets import LoopErrors, raise_descriptor_limit

_GRACE_SECONDS = 2.0  # How long the last replies get to reach their clients when the ports close.


def serve(engine_config: EngineConfig, config: ServerConfig) -> NoReturn:
    """Run the server, and end the process: with status 0 after a signal, and 1 after an engine fault."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("specjax", "INFO"), ("uvicorn.access", "INFO"), ("uvicorn.error", "WARNING")):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    # The engine's thread needs the GIL only briefly, but must not be kept waiting for it.
    sys.setswitchinterval(0.001)
    status = asyncio.run(_run(engine_config, config))
    logging.shutdown()
    # A normal exit would wait for a compiler that is still busy, or for a device that hangs.
    os._exit(status)


async def _run(engine_config: EngineConfig, config: ServerConfig) -> int:
    """Serve until a signal or a fault, and return the exit status."""
    service, signals = Service(config), asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)
    raise_descriptor_limit()
    asyncio.get_running_loop().set_exception_handler(LoopErrors())
    http = None if config.grpc else HttpListener(service)
    grpc = GrpcListener(service)
    listeners = [listener for listener in (http, grpc) if listener]
    for listener in listeners:
        await listener.start()
    urls = " and ".join(listener.url for listener in listeners)
    log.info("Listening on %s. Loading %s.", urls, engine_config.model)
    if not config.api_key and not config.host.startswith(("127.", "::1", "localhost")):
        log.warning("Anyone who reaches %s can use this server. Set --api-key to prevent that.", config.host)

    stop, fault = asyncio.create_task(signals.acquire()), asyncio.create_task(service.faulted.wait())
    loading: asyncio.Future[Any] = asyncio.wrap_future(_load(engine_config, config))
    try:
        await asyncio.wait([loading, stop], return_when=asyncio.FIRST_COMPLETED)
        if stop.done():
            return 0
        service.start(loading.result())
        gc.freeze()  # Otherwise a full garbage collection over everything imported would pause every stream.
        await grpc.report_health()
        metrics = service.metrics
        compiled = metrics.executables - metrics.executables_from_cache
        log.info("Ready on %s. Compiled %d of %d programs.", urls, compiled, metrics.executables)
        service.start_learning()
        monitor = asyncio.create_task(_monitor(service))
        await asyncio.wait([stop, fault], return_when=asyncio.FIRST_COMPLETED)
        service.not_ready = service.not_ready or "The server is shutting down."
        await grpc.report_health()
        if not fault.done():
            await _drain(service, signals)
        monitor.cancel()
        return int(service.faulted.is_set())
    finally:
        await asyncio.gather(*(listener.stop(_GRACE_SECONDS) for listener in listeners))
        service.stop_learning()


def _load(engine_config: EngineConfig, config: ServerConfig) -> Future[Model]:
    """Load the model on a daemon thread, so that a signal need not wait for the loading to end."""
    result: Future[Model] = Future()

    def load() -> None:
        try:
            result.set_result(Model(engine_config, config))
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=load, name="specjax-load", daemon=True).start()
    return result


async def _monitor(service: Service) -> None:
    """Disable any replica whose step takes too long, and log the statistics at their interval."""
    config, before = service.config, service.metrics.snapshot()
    while True:
        await asyncio.sleep(min(1, config.log_stats_interval))
        service.disable_hung_replicas()
        if not config.disable_log_stats and time.monotonic() >= before.time + config.log_stats_interval:
            now = service.metrics.snapshot()
            if line := describe_interval(before, now):
                log.info("%s", line)
            before = now


async def _drain(service: Service, signals: asyncio.Semaphore) -> None:
    """Wait for the open requests to end. Fail them at the timeout, a second signal or an engine fault."""
    seconds = service.config.shutdown_timeout
    log.info("Draining, for at most %g s.", seconds)
    deadline = time.monotonic() + seconds
    while not service.idle and signals.locked() and time.monotonic() < deadline:
        if service.faulted.is_set():
            break
        await asyncio.sleep(0.05)
    service.fail_all(Unavailable("The server shut down before this request ended. Send it again."))
