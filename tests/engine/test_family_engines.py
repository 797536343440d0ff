"""The engine on each family: one seed, one text, and the state of plain decoding after any draft."""

import functools
import json
import re

import exactness
import families
import jax
import numpy as np
import pytest
import scripted
import tiny

import specjax
from specjax import SamplingParams
from specjax.layers.cache_spec import pages_for

pytestmark = [exactness.ON_CPU_KERNELS, pytest.mark.usefixtures("one_bucket")]
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 9}
NUM_DRAFTS = 5


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """engines(family, drafter, **settings), with an empty prefix cache."""

    @functools.cache
    def folder(name):
        return families.save_release(name, families.build(name), tmp_path_factory.mktemp("family"))

    @functools.cache
    def build(name, drafter, settings):
        configs = {
            "scripted": {"method": "scripted"},
            "itself": {"model": folder(name), "draft_sample_method": "greedy"},
        }
        config = drafter and configs[drafter] | {"num_speculative_tokens": NUM_DRAFTS}
        return specjax.LLM(folder(name), speculative_config=config, **SIZES | json.loads(settings))

    def get(name, drafter=None, **settings):
        llm = build(name, drafter, json.dumps(settings))
        llm.reset_prefix_cache()
        return llm

    return get


def plainly(params):
    return params.model_copy(update={"max_speculative_tokens": 0})


@pytest.mark.parametrize("name", families.FAMILIES)
def test_drafts_batches_prefixes_and_preemption_leave_the_text_alone(engines, name):
    llm = engines(name, "scripted")
    plain = [llm.generate(tiny.ids(prompt), plainly(params))[0] for prompt, params in exactness.JOBS]
    assert all(len(set(result.outputs[0].token_ids)) > 5 for result in plain[1:4])
    for result in plain:
        text = result.prompt_token_ids + result.outputs[0].token_ids
        scripted.follow(llm, text, [token % (NUM_DRAFTS + 1) for token in text])
    llm.reset_prefix_cache()
    total = specjax.SpeculationStats.total(exactness.check_every_way(llm, exactness.essence(plain)))
    assert np.all(
        np.diff([total.num_drafts, *total.num_accepted_tokens_per_pos, 0]) < 0
    )  # Every count occurred.


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small"])
def test_a_draft_model_with_such_a_cache_stays_in_step(engines, name):
    """The target drafts its own best token, so the ranks of the sampled ones tell which drafts must stand."""
    llm, prompt = engines(name, "itself", num_gpu_blocks_override=40), tiny.ids(tiny.random_tokens(40))
    params = SamplingParams(
        seed=0, temperature=0.2 if name == "qwen3.5" else 0.05, max_tokens=70, logprobs=0, ignore_eos=True
    )
    for cached in (0, 32):
        [result] = llm.generate(prompt, params)
        [done] = result.outputs
        best, rounds = (
            [options[token].rank == 1 for token, options in zip(done.token_ids, done.logprobs, strict=True)][
                1:
            ],
            [],
        )
        while len(best) > 1:
            rounds.append([*best[: min(NUM_DRAFTS, len(best) - 1)], False].index(False))
            best = best[rounds[-1] + 1 :]
        assert result.num_cached_tokens == cached and len(set(rounds)) > 3
        assert list(done.stats.num_accepted_tokens_per_pos) == [
            sum(n > k for n in rounds) for k in range(NUM_DRAFTS)
        ]


def state_after(llm, prompt, params):
    """What the cache holds for a request once it has ended, by position."""
    llm.reset_prefix_cache()
    done = tiny.complete(llm, prompt, params)
    cache = jax.device_get(llm._engine.runner.state.cache)
    slot = llm._engine.scheduler._free_slots[-1]
    length = cache.length[slot]
    assert length == len(prompt) + len(done.token_ids) - 1
    held = []
    for group, pages, table in zip(
        llm._loaded.layout.caches[0].groups, cache.pages, cache.tables, strict=True
    ):
        positions = np.arange(length - (group.window or length), length)
        page, offset = table[slot, positions // 16], positions % 16
        held += [pages.keys[:, page, :, :, offset], pages.values[:, page, :, offset]]
    if cache.recurrent:
        matrices, history = cache.recurrent
        assert cache.settled[slot] == length
        held += [matrices[:, slot], history[:, slot, np.arange(length - 3, length) % history.shape[2]]]
    return done, held


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
@pytest.mark.parametrize("right", range(NUM_DRAFTS + 1))
def test_the_state_is_that_of_plain_decoding(engines, name, right):
    # The last round has no room for a draft, so it settles everything.
    prompt = tiny.random_tokens(9)
    params = SamplingParams(seed=0, max_tokens=2 + 24 // (right + 1) * (right + 1), ignore_eos=True)
    plain, expected = state_after(engines(name), prompt, params)
    llm = engines(name, "scripted")
    scripted.follow(llm, prompt + plain.token_ids, right)
    done, actual = state_after(llm, prompt, params)
    assert done.token_ids == plain.token_ids and done.stats.num_accepted_tokens_per_pos[0] >= 4 * (right > 0)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small", "kimi", "minimax"])
def test_no_cache_or_state_is_copied(engines, name):
    runner = engines(
        name, "scripted", num_gpu_blocks_override=4000, max_num_seqs=1, max_num_batched_tokens=6
    )._engine.runner
    programs, cache = runner.programs, runner.state.cache
    text = programs.build("verify", 6).lower(*programs.abstract_arguments("verify")).compile().as_text()
    for array in jax.tree.leaves((cache.pages, cache.recurrent)):
        shape = re.escape(f"[{','.join(map(str, array.shape))}]")
        assert re.search(rf"{shape}\S* parameter", text) and not re.search(rf"{shape}\S* copy\(", text)


def test_prompts_that_share_a_beginning_come_to_share_a_snapshot(engines):
    llm, shared = engines("qwen3.5", "scripted"), tiny.random_tokens(35)
    prompts = [tiny.ids(shared + tiny.random_tokens(20, seed)) for seed in range(3)]
    params = SamplingParams(seed=0, max_tokens=8, logprobs=1)
    warm = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in warm] == [0, 0, 32]
    llm.reset_prefix_cache()
    assert exactness.essence(llm.generate(prompts[2], params)) == exactness.essence(warm[2:])


def test_a_sliding_layer_holds_only_its_window(engines):
    llm = engines("gemma4-moe", max_num_batched_tokens=8, num_gpu_blocks_override=16)
    windows, whole = llm._engine.scheduler.pools
    assert windows.size < pages_for(128) < whole.size
    params, most = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=1), 0
    prompts = [tiny.ids(tiny.random_tokens(length)) for length in (107, 90, 5, 60)]
    for _ in llm.stream(prompts[0], params):
        most = max(most, windows.size - windows.free)
    assert most == 2
    assert exactness.essence(llm.generate(prompts, params)) == exactness.essence(
        engines("gemma4-moe").generate(prompts, params)
    )
    tiny.assert_all_returned(llm)
