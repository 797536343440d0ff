"""vLLM's launch lines, `specjax bench --endpoint` and the examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from served import Server, free_port

from specjax_serving import server as serving
from specjax_serving.load import Result, Timing

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture
def parse(run, monkeypatch):
    """The settings that a launch line comes to."""

    def settings(line):
        seen = []
        monkeypatch.setattr(serving, "serve", lambda *configs: seen.extend(configs))
        run("serve", *shlex.split(line))
        return {key: value for config in seen for key, value in config.model_dump(exclude_unset=True).items()}

    return settings


@pytest.mark.parametrize(
    "line",
    [
        f"M --speculative-config '{json.dumps(MTP)}'",
        f'M --speculative_config="{json.dumps(MTP)}"'.replace('"method": "mtp"', "method:mtp"),
        """-sc '{"method": "mtp", "num-speculative-tokens": 3}' M""",
        "M --speculative-config.method mtp --speculative_config.num_speculative_tokens=3",
        """--model M -sc '{"method": "mtp"}' -sc.num-speculative-tokens 3""",
        "M --spec-method mtp --spec-tokens 3",
    ],
)
def test_every_spelling_of_the_speculative_config(parse, line):
    settings = parse(line)
    assert (settings["model"], settings["speculative_config"]) == ("M", MTP)


def test_a_launch_line_of_vllms(parse, caplog):
    settings = parse(
        """--trust-remote-code org/a_b -tp 1 --max-model-len 32K --max-num-batched-tokens 8k
        --served-model-name a b --no-enable-prefix-caching --attention-backend TRITON_ATTN
        --enable-auto-tool-choice --tool-call-parser hermes -O3 -cc.cudagraph_mode FULL --kv-cache-dtype auto
        --no-async-scheduling --api-key=k --seed 0 --limit-mm-per-prompt '{"image": 0}' --host 0.0.0.0
        --port 8001 -pp 1 --language-model-only"""
    )
    assert settings.items() >= {
        "model": "org/a_b", "max_model_len": 32768, "max_num_batched_tokens": 8000, "port": 8001, "seed": 0,
        "served_model_name": ["a", "b"], "enable_prefix_caching": False, "api_key": ["k"], "host": "0.0.0.0",
        "tool_call_parser": "hermes",
    }.items()  # fmt: skip
    assert len(caplog.messages) == 7 and all("has no effect" in message for message in caplog.messages)
    assert "max_model_len" not in parse("M --max-model-len -1")
    assert "tool_call_parser" not in parse("M --tool-call-parser hermez")
    assert "Did you mean 'hermes'" in caplog.messages[-1]


def test_a_config_file_yields_to_the_command_line(parse, tmp_path):
    text = "model: M\nport: 1\nserved_model_name: [a, b]\nenable-prefix-caching: false\n"
    text += f"speculative-config: {MTP}\n"
    (tmp_path / "c.yaml").write_text(
        text + "enforce-eager: true\ngrpc: false\napi-key: 1234\n", "utf-16", newline="\r\n"
    )
    settings = parse(f"--config {tmp_path}/c.yaml --served-model-name c -sc.num_speculative_tokens 5")
    assert settings["speculative_config"] == MTP | {"num_speculative_tokens": 5}
    assert [
        settings[name] for name in ("model", "port", "served_model_name", "enable_prefix_caching", "api_key")
    ] == ["M", 1, ["c"], False, ["1234"]]


def test_the_default_grpc_port_follows_the_http_port():
    ports = [serving.ServerConfig(port=port).chosen_grpc_port for port in (8000, 8001, 0, 60_000)]
    assert ports == [50051, 50052, 0, 0] and serving.ServerConfig().host == "127.0.0.1"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--api-kye k", "--api-key"),
        ("--api-key ''", "empty"),
        ("--api-key --port 1", "needs a value"),
        ("--enable-lora", "does not support --enable-lora"),
        ("-pp 2", "does not support --pipeline-parallel-size"),
        ("--port 70000", "port=70000"),
        ("--port 1 --grpc-port 1", "both 1"),
        ("--grpc --grpc-port 1", "Remove it"),
        ("--ssl-keyfile a", "--ssl-certfile"),
        ("--ssl-certfile /absent", "Cannot use /absent"),
        ("--config /absent", "Cannot read --config"),
        ("--override-generation-config 5", "JSON object"),
    ],
)
def test_a_mistake_in_the_flags(run, line, says):
    assert says in run("serve", "M", *shlex.split(line), status=2).err


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    return ["--dataset", tmp_path / "prompts.txt", "--max-tokens", "20", "--ignore-eos", "--repeats", "2"]


@pytest.fixture
def fixed_n(flags):
    """Automatic N learns from each request, so it would draft differently for each protocol."""
    with Server(*flags, "--spec-tokens", "3", "--api-key", "secret") as running:
        yield running.until()


def test_bench_loads_either_protocol(run, fixed_n, dataset):
    server, lengths = fixed_n, set()
    for url in (server.grpc, server.http, f"{server.http}/v1/"):
        args = "bench", "--endpoint", url, *dataset, "--api-key", "secret"
        levels = json.loads(run(*args, "--concurrency", "1,4", "--json").out)["levels"]
        assert [(level["requests"], level["failures"], level["output_tokens"]) for level in levels] == [
            (6, 0, 120),
            (8, 0, 160),
        ]
        assert 0 < levels[0]["time_to_first_token_ms"]["median"] <= levels[0]["time_to_first_token_ms"]["p99"]
        lengths.add(levels[0]["mean_accepted_length"])
    assert len(lengths) == 1 and lengths.pop() > 1
    assert re.search(
        r"Concurrency +any\s+Requests +6\s+Failed +0", run(*args, "--request-rate", "50", "--raw").out
    )


def test_bench_says_why_it_cannot(run, server, dataset):
    for url, extra, says in [
        (server.http, [], "401"),
        (server.grpc, [], "UNAUTHENTICATED"),
        (server.grpc, ["--api-key", "secret", "other-model"], "failed every request: NOT_FOUND"),
        (f"http://127.0.0.1:{free_port()}", [], "Cannot use"),
        (server.address, [], "must start with"),
        (server.http, ["-q", "int8"], "the server's to set"),
    ]:
        assert says in run("bench", "--endpoint", url, *dataset, *extra, status=2).err


def test_the_arithmetic_of_a_load():
    result = Result.of([Timing(0, [1, 2, 5], 9, 2, 6), Timing(1, [4], 1), Timing(0, error="full")], 5)
    assert (result.failures, result.tokens_per_second, result.mean_accepted_length) == (1, 2, 4)
    assert (result.time_to_first_token_ms.median, result.time_per_output_token_ms.p99) == (2000, 500)
    assert result.longest_gap_ms == 3000


@pytest.mark.parametrize("name", ["grpc", "openai"])
def test_an_example_client(server, name):
    script = Path(__file__).parents[2] / "examples" / "serving" / f"{name}_client.py"
    command = [sys.executable, script, server.grpc if name == "grpc" else f"{server.http}/v1"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"SPECJAX_API_KEY": "secret"}
    )
    assert re.search(r"Mean accepted length \d\.\d\d", result.stdout), result.stderr
