"""Any split gives the tokens and the drafts of one device."""

import functools
import json
from unittest import mock

import exactness
import jax
import numpy as np
import pretend
import pytest
import tiny

import specjax
from specjax import SamplingParams
from specjax.checkpoint import TensorInfo
from specjax.engine import programs

PROMPTS = [tiny.ids(tiny.random_tokens(length)) for length in (21, 3, 9, 5)]
PARAMS = [
    SamplingParams(max_tokens=14, ignore_eos=True, **options)
    for options in (
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "top_k": 20, "top_p": 0.8, "min_p": 0.01, "logprobs": 3, "prompt_logprobs": 1},
        {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {262: 4, 0: 2}},
    )
]


@pytest.fixture(scope="module")
def run(family):
    """The results, the drafts of every round, and the engine."""

    @functools.cache
    @mock.patch.object(programs, "_buckets", lambda first, last, growth: [last])  # Fewer to compile.
    def results(drafter, spec, card, settings):
        target, drafters = family
        sizes = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8, **json.loads(settings)}
        llm = pretend.llm(card, target, speculative_config=drafters[drafter] | json.loads(spec), **sizes)
        drafts, results = exactness.drafts_and_results(llm, PROMPTS, PARAMS)
        return results, drafts, llm

    return lambda drafter, spec=None, card=None, **settings: results(
        drafter, json.dumps(spec or {}), card, json.dumps(settings)
    )


def assert_same(split, whole, same_drafts=True):
    exactness.assert_alike(split[0], whole[0])
    assert len({tuple(draft) for draft in whole[1]}) > 5
    assert split[1] == whole[1] or not same_drafts


@pytest.mark.parametrize(
    ("drafter", "devices"),
    tiny.crossed(
        ["eagle3", "dflash", "dspark", "draft_model", "ngram"],
        [(2, 1), (4, 2), (8, 1)],
        quick=[("eagle3", (4, 2)), ("dspark", (8, 1)), ("draft_model", (2, 1))],
    ),
    ids=str,
)
def test_every_drafter_at_every_size(run, drafter, devices):
    size, replicas = devices
    split = run(drafter, tensor_parallel_size=size, data_parallel_size=replicas)
    assert_same(split, run(drafter), same_drafts=replicas == 1)  # Replicas share out the requests.
    if replicas > 1:
        assert all(worker.engine.totals.prompt_tokens for worker in split[2]._driver._replicas.workers)


def test_the_gpus_round_when_it_is_split(run):
    assert_same(run("eagle3", card="mi300x", tensor_parallel_size=4), run("eagle3"))


def test_the_gpus_round_with_automatic_n_and_a_draft_model(run):
    split = run("draft_model", {"num_speculative_tokens": "auto"}, "r9700", tensor_parallel_size=2)
    exactness.assert_alike(split[0], run("draft_model")[0], stats=False)
    assert sum(result.outputs[0].stats.num_accepted_tokens for result in split[0]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "spec", "split"),
    [
        ("dflash2", {"draft_lm_head_quantization": "int4"}, {}),
        ("dspark", {"dspark_draft_topk": 40}, {"draft_tensor_parallel_size": 1}),
        ("draft_model", {"draft_sample_method": "probabilistic"}, {}),
    ],
)
def test_the_drafters_options(run, drafter, spec, split):
    assert_same(run(drafter, spec | split, tensor_parallel_size=4), run(drafter, spec))


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8", "load_format": "dummy"}], ids=str)
def test_no_matrix_is_ever_whole(family, monkeypatch, settings):
    shares, piece = [], TensorInfo.piece

    def watched(self, index):
        def refuse():
            assert len(self.shape) == 1
            return self.read()

        result = piece(self._replace(read=refuse), index)
        shares.extend([result.size / np.prod(self.shape)] * (len(self.shape) - 1))
        np.testing.assert_array_equal(result, self.read()[index])
        return result

    monkeypatch.setattr(TensorInfo, "piece", watched)
    llm = specjax.LLM(family[0], tensor_parallel_size=4, **settings)
    assert set(np.round(shares, 1)) == {0.2, 0.3, 0.5}  # Quarters, and each of the two KV heads.
    for array in (
        *(leaf for leaf in jax.tree.leaves(llm._loaded.models) if leaf.ndim > 1),
        *llm._engine.runner.state.cache.pages[0],
    ):
        assert [shard.data.size for shard in array.addressable_shards] == [array.size // 4] * 4


@pytest.mark.parametrize(
    ("settings", "spec", "says"),
    [
        ({"tensor_parallel_size": 3}, {}, "Sizes that do: 1, 2, 4, 8."),
        ({"tensor_parallel_size": 4, "data_parallel_size": 3}, {}, "work: 1 x 8, 2 x 4, 4 x 2, 8 x 1."),
        ({"tensor_parallel_size": 4}, {"draft_tensor_parallel_size": 2}, "Sizes that do: 1, 4."),
    ],
)
def test_a_wrong_size_names_those_that_work(family, settings, spec, says):
    with pytest.raises(specjax.SpecjaxError, match=says):
        specjax.LLM(family[0], speculative_config=family[1]["eagle3"] | spec, **settings)
