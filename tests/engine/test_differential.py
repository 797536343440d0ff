"""Random loads on each kind of cache give what plain decoding gives. parallel/ has two devices."""

import functools

import pytest
import random_load
import tiny
from exactness import ON_CPU_KERNELS
from own_drafters import with_assistant, with_mtp

import specjax

pytestmark = [ON_CPU_KERNELS, pytest.mark.usefixtures("one_bucket")]
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}
SEEDS = range(3)


@pytest.mark.parametrize(
    ("drafter", "num_drafts"),
    tiny.crossed(["near", "dspark"], ["auto", 3], quick=[("near", "auto"), ("near", 3)]),
)
def test_a_dense_target(llms, drafter, num_drafts):
    random_load.check_seeds(llms(drafter, num_drafts, num_gpu_blocks_override=9), llms(), SEEDS)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """releases(kind): a target, the `speculative_config` of its own MTP, and an engine without that."""

    @functools.cache
    def get(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "recurrent":
            target, config = with_mtp("qwen3.5", folder)[0], {"method": "mtp"}
        else:
            target, config = with_assistant("gemma4-small", folder, False)[0], {"model": folder / "assistant"}
        return tiny.save_tokenizer(target), config, specjax.LLM(target, **SIZES)

    return get


@pytest.mark.parametrize(
    ("kind", "num_drafts"),
    tiny.crossed(["recurrent", "windowed"], ["auto", 3], quick=[("recurrent", "auto"), ("windowed", "auto")]),
)
def test_a_target_with_its_own_mtp(releases, kind, num_drafts):
    target, config, plain = releases(kind)
    llm = specjax.LLM(target, speculative_config=config | {"num_speculative_tokens": num_drafts}, **SIZES)
    random_load.check_seeds(llm, plain, SEEDS)
