"""`specjax run-batch`: its results, bad lines, and resuming after every kind of interruption."""

import fcntl
import functools
import json
import os
import random
import re
import resource
import signal
import threading
import urllib.request

import pytest

from specjax.engine import runner as engine_runner
from specjax_serving.batch import runner
from specjax_serving.batch.output_file import OutputFile


def request(custom_id, url="/v1/chat/completions", **body):
    prompt = {"messages": [{"role": "user", "content": f"Hi é {custom_id}"}]} if "chat" in url else {}
    body = {"model": "tiny", "seed": 1, "max_tokens": 6, "ignore_eos": True, **prompt, **body}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def as_text(requests):
    return "".join(f"{x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)}\n" for x in requests)


# The first request is the longest, so the results come in another order than the input's.
REQUESTS = [request("r0", max_tokens=60), *(request(f"r{index}") for index in range(1, 8))]


@pytest.fixture(scope="module")
def loaded():
    """The model, which the first run of this module loads and the others reuse."""
    return []


class Batch:
    """Runs the command on two files. `asked` has the custom_ids that the latest run sent to the engine."""

    def __init__(self, command, folder):
        self.source, self.target, self.asked, self.loads = folder / "in.jsonl", folder / "out.jsonl", [], 0
        self._command = command
        self.write(REQUESTS)

    def __call__(self, *extra, status=0):
        self.asked, self.loads = [], 0
        out, err = self._command("-i", self.source, "-o", self.target, *extra, status=status)
        assert out == "" and "Traceback" not in err
        return err

    def write(self, requests):
        self.source.write_text(as_text(requests), "utf-8")

    @property
    def results(self):
        return [json.loads(line) for line in self.target.read_bytes().splitlines()]

    @property
    def choices(self):
        return [(x["custom_id"], x["response"]["body"]["choices"]) for x in self.results]


@pytest.fixture
def batch(run, flags, loaded, tmp_path, monkeypatch):
    batch = Batch(functools.partial(run, "run-batch", "--model", *flags), tmp_path)
    load, answer = runner.Model, runner._answer

    def load_once(*configs):
        batch.loads += 1
        loaded[:] = loaded or [load(*configs)]
        return loaded[0]

    def record(service, line):
        batch.asked.append(line.custom_id)
        return answer(service, line)

    monkeypatch.setattr(runner, "Model", load_once)
    monkeypatch.setattr(runner, "_answer", record)
    return batch


def comparable(value):
    """A reply without its ids and times, and without what depends on the requests before it."""
    if isinstance(value, dict):
        varies = re.compile("id|created.*|completed_at|metrics|.*cache.*|input_tokens")
        return {key: comparable(each) for key, each in value.items() if not varies.fullmatch(key)}
    return list(map(comparable, value)) if isinstance(value, list) else value


def test_the_results_are_those_of_http_in_the_inputs_order(batch, server):
    requests = [
        *REQUESTS[:3],
        request("samples", n=3, model="small", return_token_ids=True),
        request("text", "/v1/completions", prompt=["a", "b"], echo=True),
        request("choice", structured_outputs={"choice": ["yes", "no"]}),
        request("responses", "/v1/responses", input="Hi", max_output_tokens=16, max_tokens=None),
        request("messages", "/v1/messages", messages=[{"role": "user", "content": "Hi"}]),
    ]
    batch.write(requests)
    assert "all 8 requests" in batch()
    for asked, result in zip(requests, batch.results, strict=True):
        headers = {"Authorization": "Bearer secret"}
        sent = urllib.request.Request(server.http + asked["url"], json.dumps(asked["body"]).encode(), headers)
        right, response = json.load(urllib.request.urlopen(sent)), result["response"]
        assert result.keys() == {"id", "custom_id", "response", "error"}
        assert (result["custom_id"], result["error"], response["status_code"]) == (
            asked["custom_id"],
            None,
            200,
        )
        assert response["request_id"] and comparable(response["body"]) == comparable(right)
    assert len({result["id"] for result in batch.results}) == 8


def test_a_bad_line_gets_its_own_error(batch):
    bad = [
        ('{"custom_id": "cut", "meth', None, 400, "not valid JSON"),
        ("[1]", None, 400, "JSON object"),
        (request(None), None, 400, "custom_id"),
        (request("get") | {"method": "GET"}, "get", 400, "method"),
        (request("url", "/v1/embeddings"), "url", 400, "/v1/completions"),
        (request("body") | {"body": "Hi"}, "body", 400, "body"),
        (request("stream", stream=True), "stream", 400, "stream"),
        (request("model", model="gpt-4o"), "model", 404, "--served-model-name"),
        (request("beam", use_beam_search=True), "beam", 400, "use_beam_search"),
        (request("hot", temperature=9), "hot", 400, "temperature"),
        (request("long", "/v1/completions", prompt=[1] * 50_000), "long", 400, "maximum context length"),
        (request("large", "/v1/completions", prompt="a" * 300_000), "large", 413, "--max-request-bytes"),
        (request("latin", user="BYTE"), "latin", 400, "UTF-8"),
    ]
    batch.write([request(0), *(line for line, *_ in bad), request("last")])
    batch.source.write_bytes(batch.source.read_bytes().replace(b"BYTE", b"\xe9"))
    said = batch("--max-request-bytes", "200k")
    assert said.index("Line 2: The line is not valid JSON") < said.index("Loading") and "13 of them" in said
    first, *errors, last = batch.results
    assert [(x["custom_id"], x["response"]["status_code"]) for x in (first, last)] == [
        (0, 200),
        ("last", 200),
    ]
    for number, (result, (_, custom_id, status, says)) in enumerate(zip(errors, bad, strict=True), 2):
        response, error = result["response"], result["error"]["error"]
        assert (result["custom_id"], response["status_code"], response["body"]) == (custom_id, status, None)
        assert (error["code"], error["line"]) == (status, number) and says in error["message"]

    batch.write([request("hot"), request(0), request("new"), request("last")])
    batch()
    assert batch.asked == ["hot", "new"] and batch.results[1::2] == [first, last]
    assert [result["error"] for result in batch.results] == [None] * 4


def test_more_requests_than_the_queue_holds_fill_the_batch(batch, monkeypatch, caplog):
    admit, in_flight = runner.Service._admit, []
    monkeypatch.setattr(
        runner.Service, "_admit", lambda self, query: in_flight.append(self.num_open) or admit(self, query)
    )
    batch.write(request(index, max_tokens=1, n=1 + index % 2) for index in range(100))
    said = batch("--max-num-queued-reqs", "1", "--log-stats-interval", "0.01")
    assert [(x["custom_id"], x["error"]) for x in batch.results] == [(index, None) for index in range(100)]
    assert max(in_flight) == 63 and re.search(r"\d+ of 100 done", said)
    assert "--max-num-queued-reqs has no effect" in caplog.text
    batch.write(REQUESTS)
    batch.target.unlink()
    in_flight.clear()
    batch("--max-inflight", "2")
    assert max(in_flight) == 1


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_every_spelling_of_the_input_is_the_same_batch(batch, encoding, newline):
    batch()
    before = batch.target.read_bytes()
    spaced = [json.dumps(x, ensure_ascii=False, separators=(" , ", " : ")) for x in REQUESTS]
    batch.source.write_text("\n" + " \n\t\n\ufeff".join(spaced), encoding, newline=newline)
    assert "8 of the 8" in batch()
    assert batch.loads == 0 and batch.target.read_bytes() == before


def test_the_input_may_be_a_pipe(batch):
    batch.source.unlink()
    os.mkfifo(batch.source)
    threading.Thread(target=batch.write, args=[REQUESTS], daemon=True).start()
    batch()
    assert len(batch.choices) == 8


def test_a_rerun_after_a_kill_at_any_byte_does_only_what_is_missing(batch):
    batch()
    right, rng = batch.choices, random.Random(0)
    lines = batch.target.read_bytes().splitlines(keepends=True)
    rng.shuffle(lines)
    whole, first = b"".join(lines), len(lines[0])
    for cut in (0, 1, first - 1, first, first + 5, len(whole), *rng.sample(range(len(whole)), 6)):
        kept = [line for line in lines if line.rstrip() in whole[:cut]]
        batch.target.write_bytes(whole[:cut] + b"\0" * 9 * (cut == first + 5))
        batch()
        assert set(batch.asked) == {x["custom_id"] for x in REQUESTS} - {
            json.loads(x)["custom_id"] for x in kept
        }
        assert batch.choices == right and all(line in batch.target.read_bytes() for line in kept)
    assert {path.name for path in batch.target.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def interrupt(output):
    signal.raise_signal(signal.SIGINT)


def fill_the_disk(output):
    """Leave room for a part of one more result, or of the sorted copy if all results are there."""
    limit = 20 + output.path.stat().st_size * (len(output.results) < len(REQUESTS))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.fixture
def restore():
    """A function that lifts the limit on the size of files. Until the test ends, SIGINT is not ignored."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    ("method", "done", "mishap", "status", "says"),
    [
        ("add", 3, interrupt, 130, "Stopped"),
        ("add", 3, fill_the_disk, 2, "Make room"),
        ("finish", 8, fill_the_disk, 2, "Make room"),
    ],
)
def test_an_interruption_loses_no_result(batch, restore, monkeypatch, method, done, mishap, status, says):
    works = getattr(OutputFile, method)

    def troubled(output, *args):
        try:
            if len(output.results) == done:
                mishap(output)
            return works(output, *args)
        finally:
            restore()

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, method, troubled)
        assert says in batch("--max-inflight", "2", status=status)
    kept = batch.results
    assert done <= len(kept) <= done + 2
    assert {path.name for path in batch.target.parent.iterdir()} == {"in.jsonl", "out.jsonl"}
    batch()
    assert len(batch.asked) == 8 - len(kept) and all(result in batch.results for result in kept)
    assert [custom_id for custom_id, _ in batch.choices] == [x["custom_id"] for x in REQUESTS]


def test_a_mistake_stops_the_run_before_the_model_loads_and_changes_nothing(batch, run, tmp_path):
    def refused(says, *extra):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert says in batch(*extra, status=2) and batch.loads == 0
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    for requests, says in (
        ([request("a"), "", request("b"), request("a")], "Lines 1 and 4"),
        ([], "no request that can run"),
        ([json.dumps(REQUESTS, indent=2)], "a JSON object on each line"),
        ([request("a", model="gpt-4o")], "--served-model-name"),
    ):
        batch.write(requests)
        refused(says)
    batch.write(REQUESTS)
    (tmp_path / "link").symlink_to(batch.source)
    refused("overwrite the input", "-o", tmp_path / "link")
    refused("URL as --input-file", "-i", "http://127.0.0.1/in.jsonl")
    refused("URL as --output-file", "--output_file=s3://bucket/out.jsonl")
    refused("Cannot read --input-file", f"-i={tmp_path}/absent")
    refused("Cannot write --output-file", "-o", tmp_path / "absent" / "out")
    refused("not a regular file", "-o", tmp_path)
    for other in ("My notes", '{"id": "vllm-1", "custom_id": "r0", "error": null}\n', as_text(REQUESTS)):
        batch.target.write_text(other)
        refused("line 1 is not a result")

    batch.target.unlink()
    batch()
    with batch.target.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("Another run is writing")
    for changed in ([request("r0", max_tokens=61), *REQUESTS[1:]], REQUESTS[1:]):
        batch.write(changed)
        refused("'r0', whose request has since changed")
    batch.write(REQUESTS)
    before = batch.target.read_bytes()
    files, names = ("-i", batch.source, "-o", batch.target), ("--served-model-name", "other", "tiny")
    assert "a model other than other" in run("run-batch", "/absent", *files, *names, status=2).err
    assert batch.target.read_bytes() == before


def test_metrics_are_served_only_when_asked_for(batch):
    assert "Metrics" not in batch()
    batch.target.unlink()
    url = re.search(r"http://127.0.0.1:\d+/metrics", batch("--enable-metrics", "--port", "0"))[0]
    assert re.search(r"vllm:generation_tokens_total\S* 102", urllib.request.urlopen(url).read().decode())


def test_a_failed_engine_stops_the_run_and_leaves_the_rest_to_the_next(batch, loaded, monkeypatch):
    batch.write(REQUESTS[:2])
    batch()
    kept = batch.results
    batch.write(REQUESTS)

    def fail(*args):
        raise RuntimeError("the device is lost")

    monkeypatch.setattr(engine_runner.Runner, "run", fail)
    try:
        assert "The engine has failed" in batch(status=2)
    finally:
        loaded.clear()
    assert batch.results == kept
