"""The random data set of `specjax bench`."""

import itertools
import json

import pytest
import tiny

from specjax.bench.random_prompts import RandomPrompts, ordinary_tokens, range_ratios
from specjax.checkpoint import Checkpoint, Tokenizer


def draw(count=300, **settings):
    return list(itertools.islice(RandomPrompts(**settings).draw(range(100, 200)), count))


def test_the_default_lengths_are_vllms_and_a_seed_repeats():
    assert {(len(ids), output) for ids, output in draw(3)} == {(1024, 128)}
    assert draw(3) == draw(3, seed=0) != draw(3, seed=-5)


def test_lengths_cover_their_range_after_a_shared_prefix():
    settings = {"input_len": 10, "output_len": 2, "prefix_len": 4, "input_ratio": 0.25, "output_ratio": 0.9}
    prompts, outputs = zip(*draw(**settings), strict=True)
    assert {len(ids) - 4 for ids in prompts} == set(range(7, 14)) and set(outputs) == {1, 2, 3, 4}
    assert RandomPrompts(**settings).longest == 4 + 13 + 4
    assert len({tuple(ids[:4]) for ids in prompts}) == 1 and len(set(map(tuple, prompts))) == 300
    assert set(itertools.chain(*prompts)) == set(range(100, 200))
    assert range_ratios(".5") == (0.5, 0.5) and range_ratios('{"input": 0.3, "output": 0}') == (0.3, 0)


def test_no_special_token_is_drawn(target):
    ids = ordinary_tokens(Tokenizer.load(Checkpoint.open(str(target))))
    assert tiny.EOS not in ids and len(ids) >= 256 and max(ids) < tiny.VOCAB


def test_bench_generates_exactly_the_given_lengths(run, target):
    sizes = "--dtype float32 --max_num_batched_tokens 32 --max-concurrency 1,4 --num-prompts 2 --repeats 1"
    args = "bench", target, "--dataset-name", "random", *sizes.split(), "--random-input-len", "20"
    # Without ignore_eos, this bias would end every output at its first token.
    report = json.loads(
        run(*args, "--output-len", "9", "--logit-bias", f'{{"{tiny.EOS}": 100}}', "--json").out
    )
    assert [level["plain"]["output_tokens"] for level in report["levels"]] == [18, 36]
    assert (report["random"]["input_len"], report["random"]["output_len"]) == (20, 9)
    assert "may have 148 tokens" in run(*args, status=2).err


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--random-input-len 9", "--dataset is missing"),
        ("--dataset random --random-range-ratio 1", "less than 1"),
        ("--dataset random --random-range-ratio nan", "less than 1"),
        ('--dataset random --random-range-ratio {"input":0}', "less than 1"),
        ("--dataset random --random-input-len 0", "--random-input-len"),
        ("--dataset random --random-output-len 5 --max-tokens 6", "Keep one"),
        ("--dataset random --max-tokens 0", "max_tokens=0"),
        ("--dataset random --num-prompts 0", "--num-prompts 0"),
        ("--dataset gsm8k --random-prefix-len 0", "--random-prefix-len needs --dataset random"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(run, line, says):
    assert says in run("bench", "/absent", *line.split(), status=2).err
