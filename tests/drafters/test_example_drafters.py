"""The committed drafters, on their real target. They also stand for version 1 of the format."""

from pathlib import Path

import pytest

import specjax

FOLDER = Path(__file__).parents[2] / "examples" / "drafters"
PROMPT = "Write a Python function that returns the second largest number in a list."
SETTINGS = {"quantization": "int8", "temperature": 0, "max_tokens": 96}


@pytest.fixture(scope="module")
def plain():
    return specjax.generate("HuggingFaceTB/SmolLM2-135M-Instruct", PROMPT, **SETTINGS)


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark"])
def test_it_brings_its_target_and_drafts_well(plain, method):
    three = {"num_speculative_tokens": 3}  # Automatic N would let the lookup hide a bad drafter.
    done = specjax.generate(FOLDER / f"smollm2-135m-{method}", PROMPT, speculative_config=three, **SETTINGS)
    assert done.text == plain.text
    assert done.stats.mean_accepted_length > 1.6


def test_they_stay_small():
    assert sum(path.stat().st_size for path in FOLDER.glob("*/*")) < 48e6
