import re

import pytest
import tiny
from served import Server

import specjax

CONTEXT = 50_000  # A request that fills it runs for far longer than any test waits.


@pytest.fixture(scope="session")
def model(target, tmp_path_factory):
    folder = tiny.edited(target, tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)
    return tiny.edited(folder, tmp_path_factory.mktemp("served"), "generation_config.json", top_k=40)


@pytest.fixture(scope="session")
def flags(model, near):
    """N is automatic, as by default. Servers that share these also share their compiled programs."""
    sizes = "--dtype float32 --max-num-seqs 4 --max-num-batched-tokens 32 --num-gpu-blocks-override 8000"
    return [model, *sizes.split(), "--spec-model", near, "--served-model-name", "tiny", "small"]


@pytest.fixture(scope="session")
def server(flags):
    limits = "--max-request-bytes 1M --max-num-queued-reqs 40 --stall-timeout 2 --log-stats-interval 0.5"
    parsers = "--reasoning-parser qwen3 --tool-call-parser hermes"
    with Server(
        *flags, *limits.split(), *parsers.split(), "--api-key", "other", "secret", key="secret"
    ) as running:
        yield running.until()
        assert re.findall(r"(?:Traceback|failed with).*(?:\n .*)*\n.*", running.log) == []


@pytest.fixture(scope="session")
def offline(model):
    """What `specjax.generate` gives, without a drafter."""

    def generate(prompt, **options):
        return specjax.generate(
            model, prompt, dtype="float32", max_model_len=512, max_num_batched_tokens=8, **options
        )

    return generate
