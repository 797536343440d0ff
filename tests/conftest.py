import functools
import gc
import json
import os

import huggingface_hub.constants
import jax
import no_clock
import pretend
import published
import pytest
import scripted
import tiny
import torch

from specjax import drafters
from specjax.cli import main
from specjax.engine import programs
from specjax_kernels import environment

# Tiny models spend their time in LLVM, and in threads that wait for each other. XLA_FLAGS=" " turns this off.
QUICK = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
if environment.has_plugin("rocm") or environment.has_plugin("cuda"):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share the card.
    os.environ.setdefault("SPECJAX_TRIAL", "0")  # It would put a reference in the place of a wrong kernel.
else:
    os.environ.setdefault("XLA_FLAGS", QUICK)
torch.set_num_threads(1)
gc.set_threshold(100_000, 20, 100)  # Tracing makes so many objects that collections took 5% of the time.

# These take minutes each. They start first, so that no worker is left alone with one at the end.
LONGEST = [
    "test_parallel",
    "test_rocm_compiler",
    "test_gpu_round",
    "test_learner",
    "test_training",
    "test_background",
    "test_lowering",
    "test_distribution",
    "test_lifecycle",
    "test_rocm",
    "test_convert",
    "test_trial",
    "test_published",
]


class NoProgramCache(programs.ProgramCache):
    def __init__(self, *facts):
        self._key = self._folder = None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*LONGEST, item.path.stem].index(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # With SPECJAX_TEST_CACHE, all workers and runs share their compiled programs.
        cache = os.environ.get("SPECJAX_TEST_CACHE") or tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # Downloads stay where they are.
        drafters.METHODS.append(scripted.METHOD)
        no_clock.apply(patch.setattr)
        # Tests patch the code that is traced, which no key would show. test_warm_start.py turns this back on.
        patch.setattr(programs, "ProgramCache", NoProgramCache)
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_tokenizer(tiny.save_model(tmp_path_factory.mktemp("target")))


@pytest.fixture(scope="session")
def near(tmp_path_factory):
    """A drafter that is right about half the time."""
    return tiny.save_model(tmp_path_factory.mktemp("near"), noise=0.1)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """The target of the drafters in `published`."""
    return published.save_target(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def oracle(target):
    return tiny.oracle(target)


@pytest.fixture(scope="session")
def llms(target, near, tmp_path_factory):
    """llms(drafter, N, **settings): an engine for `target`, with an empty prefix cache.

    With `card`, it runs that GPU's programs and kernels.
    """
    methods = {
        "near": {"model": str(near)},
        "self": {"model": str(target)},
        "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "suffix": {"method": "suffix"},
        "scripted": {"method": "scripted"},
    }
    for method in ("eagle3", "dflash", "dspark"):
        taps = {"eagle_" * (method == "eagle3") + "aux_hidden_state_layer_ids": [0, 1, 2]}
        folder = published.save(f"speculators-{method}", tmp_path_factory.mktemp(method), **taps)
        methods[method] = {"model": str(folder)}

    @functools.cache
    def build(card, settings):
        return pretend.llm(card, target, **json.loads(settings))

    def get(drafter=None, num_drafts=3, spec=None, card=None, **settings):
        config = drafter and methods[drafter] | {"num_speculative_tokens": num_drafts} | (spec or {})
        defaults = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32}
        llm = build(card, json.dumps(defaults | settings | {"speculative_config": config}, sort_keys=True))
        llm.reset_prefix_cache()
        return llm

    return get


@pytest.fixture
def one_bucket(monkeypatch):
    """Engines that are built now compile their widest calls alone."""
    monkeypatch.setattr(programs, "_buckets", lambda first, last, growth: [last])


@pytest.fixture
def run(capsys):
    def call(*args, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        captured = capsys.readouterr()
        assert exit.value.code == status, captured.err
        return captured

    return call


@pytest.fixture
def compilations():
    """A list that grows by one with each executable that JAX compiles or loads."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
