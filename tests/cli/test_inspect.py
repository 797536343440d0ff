"""`specjax inspect`, and the sizes that flags take."""

import json
import re

import pytest

from specjax_kernels.cards import find_card

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The config of a Llama with 8B parameters."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**15}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | heads))
    return folder


def report(run, model, *flags, device="mi300x"):
    return json.loads(run("inspect", model, "--device", device, "--json", *flags).out)


def test_a_converted_folder_is_in_specjaxs_layout(run, target, tmp_path):
    run("convert", target, tmp_path / "out")
    assert "in the Hugging Face layout" in run("inspect", target).out
    assert "in the specjax layout" in run("inspect", tmp_path / "out").out
    [facts] = report(run, tmp_path / "out")["checkpoints"]
    assert (facts["layout"], facts["source_layout"]) == ("specjax", "Hugging Face")


@pytest.mark.parametrize("flags", [(), ("--kv-cache-memory-bytes", 2**33)])
def test_the_memory_rows_add_up(run, large, flags):
    table = run("inspect", large, "--device", "mi300x", *flags).out.split("Memory on each device")[1]
    usable, *rows = (
        float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+) (.iB)", table.split("\n\n")[0])
    )
    assert sum(rows) == pytest.approx(usable, abs=0.05 * 2**30 * (len(rows) + 1))  # Each is rounded.


@pytest.mark.parametrize(("text", "size"), [("32k", 32000), ("32K", 32768), ("1.5k", 1500), ("4_096", 4096)])
def test_a_size_may_have_a_suffix(run, large, text, size):
    found = report(run, large, "--context", text, "--max-model-len", text, "--max-num-batched-tokens", text)
    assert found["context"] == found["max_model_len"] == found["settings"]["max_num_batched_tokens"] == size


def test_the_caches_size_may_have_one_too(run, large):
    found = report(run, large, "--kv-cache-memory-bytes", "8G")
    assert found["settings"]["kv_cache_memory_bytes"] == 8 * 2**30


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "32kb", "k"])
def test_a_size_that_is_none_is_refused(run, large, text):
    assert "positive whole number" in run("inspect", large, "--context", text, status=2).err


@pytest.mark.parametrize(
    ("device", "name", "gib", "bandwidth"),
    [
        ("AMD Instinct MI325X", "MI325X", 256, 6e12),
        ("mi350x", "MI350X", 288, 8e12),
        ("Radeon RX 7900 XTX", "RX 7900 XTX", 24, 0.96e12),
        ("7900xtx", "RX 7900 XTX", 24, 0.96e12),
    ],
)
def test_a_card_is_known_by_its_name(run, large, device, name, gib, bandwidth):
    found = report(run, large, "--max-model-len", "4096", device=device)
    assert (found["device"], found["roofline"]["bandwidth"]) == (name, bandwidth)
    assert found["usable_bytes"] == pytest.approx(0.92 * gib * 2**30)
    assert find_card(f"AMD {name}", "gfx942", None).bandwidth == bandwidth


def test_an_unknown_card_gets_the_list_and_no_guess(run, large):
    err = run("inspect", large, "--device", "mi250x", status=2).err
    assert "mi300x" in err and "mi325x" in err and "Did you mean" not in err
