"""The commands and the examples, as a user runs them."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from specjax import SamplingParams
from specjax.bench.measure import Run, Trace

FLAGS = ["--dtype", "float32", "--temperature", "0", "--max-tokens", "12", "--max_num_batched_tokens", "32"]


@pytest.fixture(scope="module")
def expected(llms):
    return (
        llms()
        .chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=12))[0]
        .outputs[0]
    )


def test_help_does_not_import_jax():
    for command in ([], ["generate"], ["tune"], ["doctor"], ["serve"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "specjax", *command, "--help"],
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "Usage: specjax" in result.stdout
        assert "typer" in result.stderr and not re.search(
            r"\| +(jax|transformers|grpc)$", result.stderr, re.MULTILINE
        )


def test_generate_takes_a_constraint(run, target):
    out, _ = run("generate", target, "Hi", *FLAGS, "--structured-outputs", '{"regex": "[0-9]{4}"}')
    assert re.fullmatch(r"[0-9]{4}\n", out)


def test_generate_streams_text_to_stdout_and_figures_to_stderr(run, target, expected, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    out, err = run(
        "generate", target, *FLAGS, "--spec-model", target, "--spec-tokens", "3", "--color", "--compare"
    )
    assert "\x1b[32m" in out and re.sub(r"\x1b\[\d+m", "", out) == expected.text + "\n"
    assert "Mean accepted length 3.67 in 3 drafts; by position 1.00 1.00 0.67" in err
    assert re.search(r"Speedup \d+\.\d\dx.*the same text", err)


def test_generate_as_json(run, target, expected):
    out, _ = run("generate", target, "Hi", *FLAGS, "--json", "--logprobs", "1", "-sc", "{method: ngram}")
    [done] = json.loads(out)["outputs"]
    assert (done["token_ids"], done["text"], len(done["logprobs"])) == (expected.token_ids, expected.text, 12)
    assert len(done["stats"]["per_position_acceptance_rate"]) == 15


def test_a_comparison_needs_a_drafter(run, target):
    assert "needs a drafter" in run("generate", target, "Hi", "--compare", status=2).err


def test_bench(run, target, tmp_path):
    dataset = tmp_path / "[bold]prompts.txt"
    dataset.write_text("One\nTwo\nThree\n")
    args = [
        "bench",
        target,
        "--dataset",
        dataset,
        *FLAGS,
        "--ignore-eos",
        "--repeats",
        "2",
        "--concurrency",
        "1,4",
    ]
    drafted = [*args, "--spec-model", target, "--spec-tokens", "2"]
    report = json.loads(run(*drafted, "--json").out)
    assert (report["format_version"], report["num_speculative_tokens"]) == (1, 2)
    for level, requests in zip(report["levels"], (3, 4), strict=True):
        assert level["requests"] == level["identical_outputs"] == requests
        assert level["plain"]["output_tokens"] == level["speculative"]["output_tokens"] == 12 * requests
        assert (level["mean_accepted_length"], level["per_position_acceptance_rate"]) == (2.75, [1, 0.75])
        assert 0 < level["speedup"]["low"] <= level["speedup"]["median"] <= level["speedup"]["high"]
        assert level["round_cost_in_plain_steps"] > 0 and level["plain"]["time_to_first_token_ms"] > 0
    table = run(*drafted).out
    assert "[bold]prompts.txt" in table and re.search(r"Mean accepted length +2.75 +2.75", table)
    assert "Speedup" not in run(*args).out


def test_the_arithmetic_of_a_timed_run():
    timed = Run(2.0, [Trace(0, [1, 1.5, 2], [1] * 5)])
    timed.add(Run(3.0, [Trace(2, [3, 5], [1] * 10)]))
    assert (timed.tokens_per_second, timed.seconds_per_round) == (3, 1)


def test_doctor(run):
    report = json.loads(run("doctor", "--json").out)
    assert report["devices"] and report["free_memory_gib"] > 0
    assert re.search(rf"kernels +{re.escape(report['kernels'])}", run("doctor").out)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "/absent", "Hi"], "does not exist"),
        (["generate", "/absent", ""], "empty"),
        (["generate", "/absent", "Hi", "--top-p", "2"], "top_p=2.0 is not valid"),
        (["generate", "/absent", "Hi", "--temprature", "1"], "--temperature"),
        (["generate", ".", "Hi", "--compare"], "no config.json"),
        (["generate", "/absent", "Hi", "--compare", "-n", "2"], "a single sample"),
        (["generate", "/absent", "Hi", "--logit-bias", "5"], "must be a JSON object"),
        (["generate", "/absent", "Hi", "-sc", "{model: a}", "--spec-model", "b"], "model is given both"),
        (["bench", "/absent", "--dataset", "gsm9k"], "gsm8k"),
        (["bench", "/absent", "--dataset", "x", "--concurrency", "0"], "--concurrency takes"),
        (["bench", "/absent", "--dataset", "x", "--request-rate", "1"], "needs --endpoint"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(run, args, message):
    out, err = run(*args, status=2)
    assert out == "" and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("name", "says"),
    [("generate", "Paris"), ("stream", "def "), ("batch", "Rome"), ("async_streams", "Rome")],
)
def test_an_example_runs_on_real_weights(name, says, tmp_path):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert says in result.stdout
