"""Damaged sources, damaged results, full disks and kills: a clear error, and nothing that half loads."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import families
import numpy as np
import published
import pytest
import safetensors.numpy
import tiny

import specjax
from specjax import CheckpointError, SpecjaxError
from specjax_convert import staging, writers
from specjax_convert.run import convert
from specjax_convert.settings import ConvertConfig


def contents(folder):
    """But for the file in which Orbax notes the time."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "_CHECKPOINT_METADATA")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("sharded"), shard_size="250KB")


@pytest.fixture
def source(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "source")


def shard_of(folder):
    return sorted(folder.glob("*.safetensors"))[-1]


def change_header(path, change):
    raw = path.read_bytes()
    size = int.from_bytes(raw[:8], "little")
    change(header := json.loads(raw[8 : 8 + size]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[8 + size :])


def poison(path, value):
    tensors = safetensors.numpy.load_file(path)
    tensors[max(name for name in tensors if "proj" in name)][-1, -1] = value
    safetensors.numpy.save_file(tensors, path)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "lacks model-0000": lambda x: shard_of(x).unlink(),
    "truncated or damaged": lambda x: os.truncate(shard_of(x), 5000),
    "Git LFS pointer": lambda x: shard_of(x).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "safetensors is truncated": lambda x: change_header(
        shard_of(x), lambda h: h["model.norm.weight"].update(shape=[2**40] * 2)
    ),
    "outside its folder": lambda x: edit(
        x / "model.safetensors.index.json", weight_map={"a": "../b.safetensors"}
    ),
    ".safetensors holds NaN": lambda x: poison(shard_of(x), np.nan),
    "too large for float16": lambda x: poison(shard_of(x), 1e6),
    "GGUF": lambda x: (x / "config.json").rename(x / "model.gguf"),
    "quantised with awq": lambda x: edit(x / "config.json", quantization_config={"quant_method": "awq"}),
    "format_version 2": lambda x: (x / "specjax.json").write_text('{"format_version": 2}'),
    "its config gives": lambda x: edit(x / "config.json", intermediate_size=64),
}


@pytest.mark.parametrize("says", DAMAGE)
def test_a_damaged_source_is_refused_and_left_alone(run, source, tmp_path, says):
    DAMAGE[says](source)
    before = contents(source)
    assert says in run("convert", source, tmp_path / "out", "--dtype", "float16", status=2).err
    assert contents(source) == before and list(tmp_path.iterdir()) == [source]


def test_nothing_is_overwritten_unless_it_is_a_checkpoint_and_forced(run, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for out in (source, tmp_path / "link", source / "inner", tmp_path):
        assert "is SOURCE" in run("convert", source, out, "--force", status=2).err
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("mine")
    assert "no checkpoint" in run("convert", source, tmp_path / "notes", "--force", status=2).err
    run("convert", source, out := tmp_path / "deep" / "out")
    first = contents(out)
    run("convert", source, out)  # It is done already.
    assert "--force" in run("convert", source, out, "-q", "int8", status=2).err and contents(out) == first
    run("convert", source, out, "-q", "int8", "--force")
    assert contents(out) != first and list(out.parent.iterdir()) == [out]


def test_two_runs_do_not_share_a_folder(run, source, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    fcntl.flock(held := os.open(tmp_path / ".out.partial", os.O_RDONLY), fcntl.LOCK_EX)
    assert "Another conversion" in run("convert", source, tmp_path / "out", status=2).err
    os.close(held)


def test_a_full_disk_is_found_early_or_resumed_from(run, source, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_PART_BYTES", 100_000)
    with monkeypatch.context() as patch:
        patch.setattr(staging.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
        assert "GB free" in run("convert", source, tmp_path / "out", status=2).err
    save, saved = writers._save_part, []

    def fill_up(folder, leaves):
        saved.append(folder.name)
        save(folder, leaves)
        if len(saved) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writers, "_save_part", fill_up)
    assert "No space left" in run("convert", source, tmp_path / "out", status=2).err
    assert not list(tmp_path.glob(".out.partial/**/config.json")) and not (tmp_path / "out").exists()
    run("convert", source, tmp_path / "out")
    assert saved[:5] == ["00000", "00001", "00002", "00002", "00003"]
    run("convert", source, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


# Each line that it reads forks a conversion, so that a kill does not cost the imports again. The line's first
# word says before which of its file operations the conversion kills itself: 0 is none, and -1 the first
# after its result has moved into place. It prints how many it began.
FORKER = """
import itertools, os, signal, sys, orbax.checkpoint
from specjax.cli import main
from specjax_convert import run, writers
writers._PART_BYTES = writers._SHARD_BYTES = 120_000
numbers, begun, results = itertools.count(1), 0, sys.stdout

def count(event, args):
    global begun
    staged = event in ("open", "os.mkdir", "os.rename") and ".partial" in str(args[0])
    if staged or (begun and event in ("os.remove", "os.rmdir")):
        begun = number = next(numbers)
        if number == int(moment) or (moment == "-1" and os.path.exists(arguments[2])):
            print(number, file=results, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    moment, *arguments = line.split()
    if not (child := os.fork()):
        sys.stdout = sys.stderr
        sys.addaudithook(count)
        try:
            main(arguments)
        finally:
            print(begun, file=results, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize(
    "flags", ["--quantize int8", pytest.param("--to hf --force", marks=pytest.mark.slow)]
)
def test_kills_at_random_moments_end_in_the_same_checkpoint(source, tmp_path, flags):
    rng, pipes = random.Random(0), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKER], **pipes) as forker:

        def attempt(out, moment=0):
            """The file operations that it began, and its exit status."""
            print(moment, "convert", source, tmp_path / out, flags, file=forker.stdin, flush=True)
            return int(forker.stdout.readline()), int(forker.stdout.readline())

        whole, status = attempt("unbroken")
        expected = contents(tmp_path / "unbroken")
        for out, first in {"early": 3, "midway": whole // 2, "late": -1}.items():
            assert attempt(out, first)[1] == -signal.SIGKILL
            assert (tmp_path / f".{out}.partial").exists() and (tmp_path / out).exists() == (out == "late")
            for share in (0.3, 0.3, 1):
                assert not (tmp_path / out).exists() or contents(tmp_path / out) == expected
                assert attempt(out, rng.randint(1, int(share * whole)))[1] in (0, -signal.SIGKILL)
            assert not (tmp_path / out).exists() or contents(tmp_path / out) == expected
            assert attempt(out)[1] == status == 0 and contents(tmp_path / out) == expected
    assert not list(tmp_path.glob(".*"))


def test_notes_without_their_files_are_not_resumed_from(source, tmp_path, monkeypatch):
    """As after a kill between the move of the result and the removal of what was staged."""
    config = ConvertConfig(source=source, out=tmp_path / "out", to="hf", force=True)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.rmtree", lambda *args, **options: None)
        convert(config)
    expected = contents(tmp_path / "out")
    convert(config)
    assert contents(tmp_path / "out") == expected


def test_any_damage_to_a_result_is_found_at_load(source, tmp_path):
    convert(ConvertConfig(source=source, out=tmp_path / "out", quantize="int8"))
    rng, files = random.Random(0), sorted((tmp_path / "out").glob("weights/*/t*/*"))
    for path in [*rng.sample(files, 12), tmp_path / "out" / "specjax.json"]:
        good = path.read_bytes()
        at = rng.randrange(len(good))
        flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        for bad in (good[: len(good) // 2], None, flipped)[: 3 if path.name[0].isdigit() else 1]:
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(CheckpointError, match=str(path.parent)):
                specjax.engine.load_model(specjax.config.EngineConfig(model=tmp_path / "out"))
        path.write_bytes(good)


ODD = [None, True, -1, 0, 3, 2**40, 1.5, "", "x", [], [[]], [1, "a"], {}, {"a": None}]


def mutate(value, rng):
    """Replace or drop one entry, at any depth."""
    key = rng.choice(sorted(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.7:
        mutate(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(ODD)


@pytest.mark.parametrize(
    "kind",
    ["llama", "qwen3.5-moe", "gemma4-small", "kimi", "minimax", "speculators-dspark", "zlab", "converted"],
)
def test_damaged_headers_and_configs_give_only_clear_errors(kind, source, tmp_path):
    if kind in families.FAMILIES:
        source = families.save_release(kind, families.build(kind), tmp_path / kind)
    elif kind == "converted":
        convert(ConvertConfig(source=source, out=(source := tmp_path / kind), quantize="int4"))
    elif kind != "llama":
        source = published.save(kind, tmp_path / kind)
    files, refused = (
        [path for path in sorted(source.iterdir()) if path.suffix in (".json", ".safetensors")],
        0,
    )
    for seed in range(60):
        rng = random.Random(seed)
        good = (path := rng.choice(files + [source / "config.json"] * 2)).read_bytes()
        if path.suffix == ".json":
            mutate(content := json.loads(good), rng)
            path.write_text(json.dumps(content))
        else:
            change_header(path, lambda header, rng=rng: mutate(header, rng))
        try:
            convert(ConvertConfig(source=source, out=tmp_path / "out"), dry_run=True)
        except SpecjaxError as error:
            assert str(source) in str(error)
            refused += 1
        path.write_bytes(good)
    assert refused > 15
