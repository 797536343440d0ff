"""Traffic for a tiny model whose drafter learns."""

import json

import numpy as np
import tiny

import specjax
from specjax import SamplingParams, SpeculationStats
from specjax.learning import learner
from specjax.learning.attempt import attempt
from specjax.training.answers import Corpus
from specjax.training.traffic import HELD_OUT, TRAINING, list_shards

SIZES = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32}
REPLY_LENGTH = 24


def start(target, drafter, folder, spec=None, **settings):
    config = {"model": drafter and str(drafter), "num_speculative_tokens": 3, "learn_dir": folder}
    return specjax.LLM(target, speculative_config=config | (spec or {}), **SIZES | settings)


def prompts(count, seed=0):
    return np.random.default_rng(seed).integers(10, 20, (count, 6)).tolist()


def params(seed, **changes):
    fields = {"temperature": 0.5, "seed": seed, "max_tokens": REPLY_LENGTH, "ignore_eos": True}
    return SamplingParams(**fields | changes)


def serve(llm, count, seed=0, **changes):
    """The completions of `count` seeded requests."""
    given = [params(index, **changes) for index in range(count)]
    return [done.outputs[0] for done in llm.generate([tiny.ids(ids) for ids in prompts(count, seed)], given)]


def texts(completions):
    return [done.token_ids for done in completions]


def accepted_length(completions):
    return SpeculationStats.total(done.stats for done in completions).mean_accepted_length


def stored(llm):
    """Every answer in the folder, once those that are under way have been written."""
    llm._learner.flush()
    shards = [
        shard for part in (TRAINING, HELD_OUT) for shard in list_shards(llm._learner.folder.path / part)
    ]
    return Corpus([shard.path for shard in shards])


def readings(llm):
    return {x.name.removeprefix("specjax:learn_"): x.value for x in llm.get_metrics() if ":learn_" in x.name}


def in_this_process(monkeypatch):
    """Attempts then need no imports, and see the test's other patches."""

    def run(job, pace, cancelled):
        return attempt(type(job).model_validate_json(job.model_dump_json()))

    monkeypatch.setattr(learner, "run_child", run)


def set_rate(folder, factor=4):
    """A random drafter needs a higher learning rate than a trained one."""
    path = folder / "state.json"
    path.write_text(
        json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"rate_factor": factor})
    )
