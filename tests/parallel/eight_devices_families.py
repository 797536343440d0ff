"""Every family on four devices gives the text of one, with drafts, prefix hits and preemption."""

import exactness
import families
import own_drafters
import pytest
import random_load
import scripted
import tiny
import torch
from own_drafters import with_mtp

import specjax
from specjax.config import EngineConfig
from specjax.engine import load_model

pytestmark = pytest.mark.usefixtures("one_bucket")
THREE = {"num_speculative_tokens": 3}
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}
# The other families are split below, with drafters of their own: the dense Qwen3.5 on two devices.
SCRIPTED = ["qwen2", "mistral", "qwen3-moe", "qwen3.5-moe", "gemma4-moe", "gpt-oss", "kimi", "minimax"]
QUICK = [("qwen3.5-moe",), ("kimi",)]


def check(whole, split):
    """The devices add up in another order, so only the logprobs' last bits may differ."""
    expected = [result.outputs[0] for result in exactness.one_by_one(whole)]
    alone = [result.outputs[0] for result in exactness.one_by_one(split)]
    assert [(done.token_ids, done.stats) for done in alone] == [
        (done.token_ids, done.stats) for done in expected
    ]
    prompt, params = exactness.JOBS[0]
    _, [warm] = (split.generate(tiny.ids(prompt), params) for _ in range(2))
    assert warm.num_cached_tokens and warm.outputs[0].token_ids == expected[0].token_ids
    results = exactness.together(split)
    assert split._engine.scheduler.num_preemptions
    for result, done in zip(results, expected, strict=True):
        assert result.outputs[0].token_ids == done.token_ids
        assert result.outputs[0].cumulative_logprob == pytest.approx(done.cumulative_logprob, abs=1e-3)
    assert sum(done.stats.num_accepted_tokens for done in expected) > 0
    tiny.assert_all_returned(split)


@pytest.mark.parametrize("name", tiny.crossed([*SCRIPTED, "glm"], quick=QUICK))
def test_with_scripted_drafts(name, tmp_path, monkeypatch):
    # The devices divide an indexer's rows, as they do for a long prompt.
    monkeypatch.setattr("specjax.layers.indexer._DIVIDED_ROWS", 8)
    folder = families.save_release(name, families.build(name), tmp_path)
    whole, split = (
        specjax.LLM(
            folder, speculative_config={"method": "scripted"} | THREE, tensor_parallel_size=n, **SIZES
        )
        for n in (1, 4)
    )
    for result in exactness.one_by_one(whole):
        text = result.prompt_token_ids + result.outputs[0].token_ids
        for llm in (whole, split):
            scripted.follow(llm, text, [token % 4 for token in text])
    check(whole, split)


def test_each_device_gets_the_cache_scales_of_its_own_kv_head(tmp_path):
    scales = {
        f"model.layers.0.self_attn.{kind}_scale": torch.tensor([n, n + 1.0])
        for kind, n in (("k", 2), ("v", 4))
    }
    folder = families.save_release("gpt-oss", families.build("gpt-oss"), tmp_path, scales)
    loaded = load_model(EngineConfig(model=folder, tensor_parallel_size=4, kv_cache_dtype="fp8"))
    shards = loaded.models.target.layers[0].mixer.cache_scales.get_value().addressable_shards
    assert [shard.data.tolist() for shard in shards] == [[[2], [4]]] * 2 + [[[3], [5]]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek", "gemma4-moe", "gemma4-small"])
def test_with_mtp(name, tmp_path):
    if "gemma" in name:
        folder, config = (
            own_drafters.with_assistant(name, tmp_path, "small" in name)[0],
            {"model": tmp_path / "assistant"},
        )
    else:
        folder, config = own_drafters.with_mtp(name, tmp_path)[0], {"method": "mtp"}
    check(
        *(
            specjax.LLM(folder, speculative_config=config | THREE, tensor_parallel_size=n, **SIZES)
            for n in (1, 4)
        )
    )


@pytest.mark.parametrize("num_drafts", ["auto", pytest.param(3, marks=pytest.mark.slow)])
def test_a_random_load_on_two_devices_gives_what_plain_decoding_gives(num_drafts, tmp_path):
    target = tiny.save_tokenizer(with_mtp("qwen3.5", tmp_path)[0])
    llm, plain = (
        specjax.LLM(target, speculative_config=config, tensor_parallel_size=2, **SIZES)
        for config in ({"method": "mtp", "num_speculative_tokens": num_drafts}, None)
    )
    random_load.check_seeds(llm, plain, range(3, 5), tolerance=1e-5)  # XLA sums the split logits.
