"""The training data: the target's answers and hidden states, in shards on disk."""

from __future__ import annotations

import itertools
import random
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from specjax.checkpoint import writing
from specjax.checkpoint.tensors import list_tensors
from specjax.config import EngineConfig, SamplingParams, TrainingConfig
from specjax.errors import InputError
from specjax.training.folders import claim, digest
from specjax.training.recorder import Answer, Job, record

Ids = tuple[int, ...]
_SHARD = 100  # The number of answers in one file.
_HELD_OUT = 12  # The most prompts that are held out from each source.
_DECIDE_ANSWERS = {"model", "revision", "quantization", "max_tokens", "temperature", "seed"}


def split_prompts(
    sources: Sequence[Sequence[Ids]], count: int | None, seed: int
) -> tuple[list[Ids], list[Ids]]:
    """Return the prompts to answer for training, taken from the sources in rotation, and those held out.

    With a `count`, a source that runs out starts over. Without one, each prompt is used once.
    """
    shuffled = []
    for source in sources:
        shuffled.append(list(dict.fromkeys(source)))
        random.Random(seed).shuffle(shuffled[-1])
    held = dict.fromkeys(ids for source in shuffled for ids in source[: min(len(source) // 10, _HELD_OUT)])
    held = held or dict.fromkeys([ids for source in shuffled for ids in source][:1])
    left = [kept for source in shuffled if (kept := [ids for ids in source if ids not in held])]
    if not left:
        raise InputError("Training needs at least two different prompts that fit the context. Give more.")
    # A source that is named twice has one stream, so it goes twice as fast and does not repeat itself.
    streams = {tuple(source): iter(source) if count is None else itertools.cycle(source) for source in left}
    groups = itertools.zip_longest(*(streams[tuple(source)] for source in left))
    return list(itertools.islice((ids for group in groups for ids in group if ids), count)), list(held)


class Span(NamedTuple):
    """The rows of a shard that hold one answer."""

    path: Path
    start: int
    end: int


class Corpus:
    """Answers on disk, read one at a time."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self.shards = shards
        self.spans = [
            Span(path, start, end)
            for path in shards
            for start, end in itertools.pairwise([0, *list_tensors([path])["ends"].read().tolist()])
        ]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Answer:
        path, start, end = self.spans[index]
        with safe_open(path, "np") as file:
            return Answer(*(file.get_slice(name)[start:end] for name in Answer._fields))

    @property
    def lengths(self) -> np.ndarray:
        return np.array([span.end - span.start for span in self.spans])

    def column(self, name: str) -> np.ndarray:
        """One of the shards' tensors, joined."""
        return np.concatenate([list_tensors([path])[name].read() for path in self.shards])

    def token_counts(self, vocab: int) -> np.ndarray:
        """How often each token is expected to occur in the answers."""
        counts = np.zeros(vocab)
        for tensors in (list_tensors([path]) for path in self.shards):
            ids, probs = tensors["top_ids"].read(), tensors["top_probs"].read()
            counts += np.bincount(ids.ravel(), probs.ravel(), vocab)
        return counts


def shard_tensors(answers: Sequence[Answer], features: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The tensors of a shard with these answers. `features` is an array to reuse for the largest of them."""
    tensors = {"ends": np.cumsum([len(answer.tokens) for answer in answers])}
    for name, parts in zip(Answer._fields, zip(*answers, strict=True), strict=True):
        tensors[name] = np.concatenate(parts, out=features if name == "features" else None)
    return tensors


def _check_space(folder: Path, written: Path, shards_left: int) -> None:
    """Stop early if the remaining shards, each the size of the one just `written`, would not fit."""
    needed, free = written.stat().st_size * shards_left, shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The remaining answers need about {needed / 1e9:.1f} GB, but {folder} has "
            f"{free / 1e9:.1f} GB free. Give fewer --answers or --taps, or a --work on a larger disk."
        )


def make_answers(
    settings: TrainingConfig,
    sources: Sequence[Sequence[Ids]],
    taps: list[int],
    max_len: int,
    template_digest: str | None,
    say: Callable[[str], None],
) -> tuple[list[Path], list[Path]]:
    """Generate the missing shards, and return those to train on and those with greedy, held-out answers.

    Each process generates its share of the shards, and then waits for the others.
    """
    folder = settings.work_folder / "answers"
    prompts, held = split_prompts(sources, settings.answers, settings.seed)
    shared = settings.model_dump(include=_DECIDE_ANSWERS) | {"chat_template": template_digest}
    prompts_digest = digest([sources, settings.answers is None])
    claim(folder, {**shared, "max_model_len": max_len, "taps": taps, "prompts": prompts_digest})

    def job(index: int) -> Job:
        filters = {"temperature": settings.temperature, "top_p": 0.8, "top_k": 20}  # These follow DeepSpec.
        seed = settings.seed << 32 | index
        return prompts[index], SamplingParams.of(**filters, seed=seed, max_tokens=settings.max_tokens)

    greedy = SamplingParams(temperature=0, max_tokens=settings.max_tokens)
    shards: dict[Path, list[Job]] = {folder / "held-out.safetensors": [(ids, greedy) for ids in held]}
    for start in range(0, len(prompts), _SHARD):
        end = min(start + _SHARD, len(prompts))
        shards[folder / f"{start:08}-{end:08}.safetensors"] = [job(index) for index in range(start, end)]

    ours = [path for path in list(shards)[settings.process_id :: settings.num_processes] if not path.exists()]
    if ours:
        engine = EngineConfig.of(
            **settings.model_dump(include={"model", "revision", "quantization", "max_num_seqs"}),
            max_model_len=max_len,
        )
        answers = record(engine, taps, (item for path in ours for item in shards[path]))
        began, tokens = time.monotonic(), 0
        for done, path in enumerate(ours, 1):
            batch = list(itertools.islice(answers, len(shards[path])))
            with writing(path) as partial:
                safetensors.numpy.save_file(shard_tensors(batch), partial)
            tokens += sum(len(answer.tokens) for answer in batch)
            say(f"Answers: shard {done} of {len(ours)}, {tokens} tokens, {time.monotonic() - began:.0f} s")
            _check_space(folder, path, len(ours) - done)
    wait_for_files(shards, say)
    held_out, *rest = shards
    return rest, [held_out]


def wait_for_files(paths: Iterable[Path], say: Callable[[str], None]) -> None:
    for waited in itertools.count(1):
        if not (missing := [path for path in paths if not path.exists()]):
            return
        if waited % 60 == 0:
            say(f"Waiting for another process to write {missing[0]}; all must share that folder.")
        time.sleep(1)
