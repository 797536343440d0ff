"""How a server starts, stops and fails, alone and behind a gateway."""

import os
import re
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import openai
import pytest
import soak
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from served import Server, free_port, wait_for

from specjax_serving import Client

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"ignore_eos": True, "max_tokens": 40_000}
# This code lets a test control the server through files. Loading waits while the file "loading" exists, each
# round waits while "paused" exists, and "fail" makes either raise an error.
LEVERS = """
import os, time
from specjax.engine import Engine
from specjax.engine import runner
def held(call, name):
    def wrapper(*args):
        while os.path.exists("{0}/" + name):
            time.sleep(0.01)
        if os.path.exists("{0}/fail"):
            raise RuntimeError("the device is lost")
        return call(*args)
    return wrapper
Engine.warm_up, runner.Runner.run = held(Engine.warm_up, "loading"), held(runner.Runner.run, "paused")
"""


def health(server):
    """Over HTTP and over gRPC."""
    try:
        status = urllib.request.urlopen(f"{server.http}/health").status
    except urllib.error.HTTPError as error:
        status = error.code
    with server.channel() as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return status, reply.ServingStatus.Name(reply.status)


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


def test_a_restart_compiles_nothing_and_sigterm_drains(server, flags, offline, tmp_path):
    (tmp_path / "loading").touch()
    with (
        Server(*flags, prelude=LEVERS.format(tmp_path)) as again,
        again.until("Listening on").client() as client,
    ):
        assert health(again) == (503, "NOT_SERVING")
        assert code_of(lambda: client.generate("Hi")) == "UNAVAILABLE"
        (tmp_path / "loading").unlink()
        assert re.search(r"Compiled 0 of [1-9]", again.until().log) and health(again) == (200, "SERVING")

        (tmp_path / "paused").touch()
        options = {"seed": 1, "max_tokens": 100}
        with ThreadPoolExecutor() as pool:
            ours = pool.submit(client.generate, "Hi", **options)
            theirs = pool.submit(again.openai().chat.completions.create, model="tiny", messages=HI, **options)
            wait_for(lambda: (now := client.statistics()).running_requests + now.waiting_requests == 2)
            again.process.terminate()
            wait_for(lambda: health(again) == (503, "NOT_SERVING"))
            assert code_of(lambda: client.generate("Hi")) == "UNAVAILABLE"
            (tmp_path / "paused").unlink()
            right = offline("Hi", **options).text
            assert ours.result().outputs[0].text == theirs.result().choices[0].message.content == right
        assert again.process.wait(10) == 0


@pytest.mark.parametrize(("lever", "says"), [("fail", "the device is lost"), ("paused", "--engine-timeout")])
def test_a_fault_or_a_hang_fails_every_request_and_the_process(flags, tmp_path, lever, says):
    with (
        Server(*flags, "--engine-timeout", "2", prelude=LEVERS.format(tmp_path)) as broken,
        ThreadPoolExecutor() as pool,
    ):
        client, create = broken.until().client(), broken.openai().completions.create
        with broken.channel() as channel:
            states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(states).status == health_pb2.HealthCheckResponse.SERVING
            calls = [
                pool.submit(lambda: list(client.stream("Hi", **ENDLESS))),
                pool.submit(client.generate, "Hi", n=4, **ENDLESS),
                pool.submit(lambda: list(create(model="tiny", prompt="Hi", stream=True, extra_body=ENDLESS))),
                pool.submit(create, model="tiny", prompt="Hi", extra_body=ENDLESS),
            ]
            wait_for(lambda: client.statistics().waiting_requests == 3)
            (tmp_path / lever).touch()
            errors = [call.exception(20) for call in calls]
            assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert [error.code().name for error in errors[:2]] == ["INTERNAL"] * 2
        assert [error.body["code"] for error in errors[2:]] == [500] * 2
        assert broken.process.wait(10) == 1 and says in broken.log


def test_a_fault_that_passes_fails_only_the_requests_that_it_met(flags, offline, tmp_path):
    once = f"""
import os
from specjax.engine import runner
def run(*args, works=runner.Runner.run):
    if os.path.exists("{tmp_path}/fail"):
        os.remove("{tmp_path}/fail")
        raise RuntimeError("a passing fault")
    return works(*args)
runner.Runner.run = run
"""
    with Server(*flags, prelude=once) as server:
        client, options = server.until().client(), {"seed": 1, "max_tokens": 20}
        (tmp_path / "fail").touch()
        assert code_of(lambda: client.generate("Hi", **options)) == "INTERNAL"
        assert client.generate("Hi", **options).outputs[0].text == offline("Hi", **options).text
        assert health(server) == (200, "SERVING") and "a passing fault" in server.log


def test_more_silent_clients_than_descriptors(flags):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    with Server(*flags, "--stall-timeout", "3", prelude=limit) as server, ExitStack() as stack:
        address = "127.0.0.1", int(server.until().http.rsplit(":", 1)[1])
        silent = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(300)]
        for connection in silent[::2]:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: ")
        assert urllib.request.urlopen(f"{server.http}/health", timeout=60).status == 200
        for connection in silent:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        assert "Traceback" not in server.log and server.log.count("file descriptors are in use") <= 2


def test_tls_a_key_from_the_environment_and_the_operators_defaults(flags, offline, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "authority.pem"
    authority.cert_pem.write_to_path(pem)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "chat.jinja").write_text("{{ greeting }}{{ messages[0].content }}", "utf-8-sig")
    own = [
        *("--ssl-certfile", tmp_path / "server.pem", "--chat-template", tmp_path / "chat.jinja"),
        *("--default-chat-template-kwargs.greeting", "Oh ", "--generation-config", "vllm"),
        *("--override-generation-config", '{"temperature": 1.5, "max_new_tokens": 30000}'),
        *("--shutdown-timeout", "0.2", "--trust-remote-code"),
    ]
    with Server(*flags, *own, key="k", env=os.environ | {"VLLM_API_KEY": "k"}) as secure:
        client = secure.until().client(ca_certs=pem)
        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=pem))
        reply = secure.openai(http_client=trusting).chat.completions.create(
            model="tiny", messages=HI, seed=0, max_tokens=30
        )
        right = offline("Oh Hi", raw=True, seed=0, max_tokens=30, temperature=1.5, top_k=0).text
        assert (
            reply.choices[0].message.content
            == client.generate("Hi", seed=0, max_tokens=30).outputs[0].text
            == right
        )
        with pytest.raises(grpc.RpcError, match="exceeds max_tokens=30000"):
            client.generate("Hi", min_tokens=30_001, **ENDLESS)
        assert code_of(Client(secure.grpc, ca_certs=pem).statistics) == "UNAUTHENTICATED"
        assert code_of(Client(secure.address, api_key="k").statistics) == "UNAVAILABLE"
        assert "--trust-remote-code has no effect" in secure.log

        stream = client.stream("Hi", **ENDLESS)
        next(stream)
        secure.process.terminate()
        with pytest.raises(grpc.RpcError, match="shut down before"):
            list(stream)
        assert secure.process.wait(10) == 0


def test_a_taken_port_or_a_missing_model_is_one_message(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for args, says in (
            ([model, "--grpc-port", port], "in use. Change --grpc-port"),
            (["/absent"], "not exist"),
        ):
            with Server(*args) as failed:
                assert failed.process.wait(60) == 2 and says in failed.log and "Traceback" not in failed.log


def test_the_gateway_spreads_load_and_outlives_a_server(flags, offline, tmp_path):
    with (
        Server(*flags, "--grpc") as first,
        Server(*flags, "--grpc") as second,
        (tmp_path / "log").open("w") as log,
    ):
        nodes, port = [first.until(), second.until()], free_port()
        assert first.http is None
        options = (
            f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        )
        command = [sys.executable, "-m", "smg.cli", "launch", *options.split(), "--policy", "round_robin"]
        gateway = subprocess.Popen(
            [*command, "--worker-urls", first.grpc, second.grpc], stdout=log, stderr=log
        )
        sdk = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=60)

        def ask(seed):
            options = {"seed": seed, "max_tokens": 30, "temperature": 1}
            right = offline(HI, **options)
            reply = sdk.chat.completions.create(model="tiny", messages=HI, **options)
            *pieces, last = sdk.chat.completions.create(
                model="tiny", messages=HI, stream=True, stream_options={"include_usage": True}, **options
            )
            texts = (
                "".join(piece.choices[0].delta.content or "" for piece in pieces),
                reply.choices[0].message.content,
            )
            # The gateway decodes broken UTF-8, which random weights write, in its own way.
            assert len({re.sub("[^!-~]", "", text) for text in (*texts, right.text)}) == 1
            assert reply.usage.completion_tokens == last.usage.completion_tokens == len(right.token_ids)

        def both_have_served():
            try:
                ask(0)
            except openai.APIError:
                assert gateway.poll() is None, (tmp_path / "log").read_text()
            return all(node.client().statistics().output_tokens for node in nodes)

        try:
            wait_for(both_have_served, 90)
            streams = [
                sdk.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=ENDLESS)
                for _ in nodes
            ]
            wait_for(lambda: all(node.client().statistics().running_requests for node in nodes))
            first.process.kill()
            for seed in range(1, 7):
                ask(seed)
            for stream in streams:
                stream.close()
            wait_for(lambda: second.client().statistics().running_requests == 0, 10)
        finally:
            gateway.kill()
            gateway.wait()


def test_a_short_soak(model, near):
    report = soak.soak(12, model, ["--spec-model", near], dtype="float32")
    assert report["accepted drafts"] > 0
