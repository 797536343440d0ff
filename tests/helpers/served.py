"""A real server process on loopback, and its clients."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import anthropic
import grpc
import no_clock
import openai
from prometheus_client.parser import text_string_to_metric_families

from specjax_serving import Client

# transformers takes seconds to import torch, which the server has no use for.
_MAIN = "import sys; sys.modules['torch'] = None\n{}\nfrom specjax.cli import main; main()"


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def named_events(stream):
    """The values of a stream in which each event is named after its value's type."""
    *events, rest = stream.split("\n\n")
    pairs = [re.fullmatch("event: (.*)\ndata: (.*)", event).groups() for event in events]
    values = [json.loads(data) for _, data in pairs]
    assert not rest and [name for name, _ in pairs] == [value["type"] for value in values]
    return values


class Server:
    """`prelude` is Python that runs first, to break something. If `timed`, the engine reads the clock."""

    def __init__(self, *args, key=None, prelude="", env=None, timed=False):
        prelude = prelude if timed else no_clock.PRELUDE + prelude
        self._folder, self.key = tempfile.TemporaryDirectory(), key
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, "-c", _MAIN.format(prelude), "serve", *map(str, args), "--port", "0"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, stdout=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.process.kill()
        self.process.wait()
        if details[0]:
            print(re.sub(".* INFO .*\n", "", self.log)[-5000:])
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def until(self, line="Ready on"):
        wait_for(lambda: line in self.log or self.process.poll() is not None, 300)
        assert line in self.log, self.log
        self.http, self.grpc = (
            found[0] if (found := re.search(rf"{scheme}s?://127.0.0.1:\d+", self.log)) else None
            for scheme in ("http", "grpc")
        )
        return self

    @property
    def address(self):
        return self.grpc.split("//")[1]

    def client(self, **options):
        return Client(self.grpc, api_key=self.key, **options)

    def channel(self, **options):
        return grpc.insecure_channel(self.address, **options)

    def openai(self, **options):
        return openai.OpenAI(base_url=f"{self.http}/v1", api_key=self.key or "none", max_retries=0, **options)

    def anthropic(self):
        return anthropic.Anthropic(base_url=self.http, api_key=self.key or "none", max_retries=0, timeout=60)

    def request(self, path, body=None, headers=None, method=None):
        """The status, headers and content of a plain HTTP request. By default it has the key."""
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        content = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection(self.http.split("//")[1], timeout=30)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, response.headers, json.loads(text) if text.startswith("{") else text

    def metrics(self):
        """By name, followed by the value of any label besides the model and the engine."""
        with urllib.request.urlopen(f"{self.http}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        values = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = [value for name, value in sample.labels.items() if name not in ("model_name", "engine")]
            name = " ".join([sample.name, *labels])
            values[name] = values.get(name, 0) + sample.value
        return values

    def is_idle(self):
        values = self.metrics()
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return not any(values[f"vllm:{name}"] for name in names)
