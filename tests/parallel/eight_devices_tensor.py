"""Any split gives the tokens and the drafts of one device."""

import functools
import json
from unittest import mock

import jax
import numpy as np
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
    """The results, and the drafts of every round. Random drafters are seldom right, so the latter matter."""

    @functools.cache
    @mock.patch.object(programs, "_buckets", lambda first, last, growth: [last])  # Fewer to compile.
    def results(drafter, spec, settings):
        target, drafters = family
        sizes = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8, **json.loads(settings)}
        llm = specjax.LLM(target, speculative_config=drafters[drafter] | json.loads(spec), **sizes)
        runner, drafts = llm._engine.runner, []
        launch = runner.run

        def record(*args):
            report, draft = launch(*args), jax.device_get(runner.state.draft)
            drafts.extend(
                tokens[:count].tolist() for tokens, count in zip(draft.tokens, draft.counts, strict=True)
            )
            return report

        runner.run = record
        return llm.generate(PROMPTS, PARAMS), drafts, llm

    return lambda drafter, spec=None, **settings: results(
        drafter, json.dumps(spec or {}), json.dumps(settings)
    )


def assert_same(split, whole, same_drafts=True):
    for ours, theirs in zip(split[0], whole[0], strict=True):
        [a], [b] = ours.outputs, theirs.outputs
        assert (a.token_ids, a.stats) == (b.token_ids, b.stats)
        for x, y in zip(
            [*(a.logprobs or []), *(ours.prompt_logprobs or [])[1:]],
            [*(b.logprobs or []), *(theirs.prompt_logprobs or [])[1:]],
            strict=True,
        ):
            assert [(token, entry.rank) for token, entry in x.items()] == [
                (token, entry.rank) for token, entry in y.items()
            ]
            assert [entry.logprob for entry in x.values()] == pytest.approx(
                [entry.logprob for entry in y.values()], abs=1e-4
            )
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "spec", "split"),
    [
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
        *(leaf for leaf in jax.tree.leaves(llm._parts.models) if leaf.ndim > 1),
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
