"""`specjax train` on a tiny target."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap

import numpy as np
import own_drafters
import published
import pytest
import safetensors.numpy
import tiny
import torch
import yaml
from scipy.special import expit, log_softmax, softmax

import specjax
from specjax import SamplingParams, SpeculationStats, cli
from specjax.bench.drafts import with_default_drafts
from specjax.checkpoint import Checkpoint, Tokenizer
from specjax.drafters import dspark, losses
from specjax.drafters.tapped import Guess
from specjax.training.answers import Corpus, split_prompts
from specjax.training.batches import Rows

SHAPES = {
    "eagle3": "{}",
    "dflash": '{"num_hidden_layers": 2}',
    "dflash2": '{"num_hidden_layers": 1, "selector_rank": 16, "selector_top_k": 8}',
    "dspark": '{"num_hidden_layers": 1, "markov_rank": 16}',
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    words = np.random.default_rng(0).choice(["red", "green", "blue", "sky", "tree", "sea"], (400, 4))
    (folder / "prompts.txt").write_text("\n".join(" ".join(line) for line in words))
    return folder


@pytest.fixture(scope="module")
def arguments(target, home):
    def build(name, method="eagle3", model=target, **changes):
        flags = {"method": method, "prompts": home / "prompts.txt", "out": home / name, "work": home / "work"}
        flags |= {"answers": 130, "max-tokens": 24, "temperature": 0.3, "taps": "0,1,2", "max-model-len": 80}
        flags |= {
            "spec-tokens": 3,
            "drafter-config": SHAPES.get(method, "{}"),
            "steps": 150,
            "anchors": 24,
            "batch-size": 8,
        }
        flags |= {key.replace("_", "-"): value for key, value in changes.items()}
        return [
            "train",
            str(model),
            "--json",
            *(f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items() if v is not None),
        ]

    return build


def run(capsys, arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    out, err = capsys.readouterr()
    return stop.value.code, out, err


def train(capsys, arguments):
    status, out, err = run(capsys, arguments)
    assert status == 0, err
    return json.loads(out)


def start(arguments, **env):
    command = [sys.executable, "-m", "specjax", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | env
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out.splitlines()[-1]), err


def weights(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def held_out(home):
    return Corpus([home / "work/answers/held-out.safetensors"])


def decode_held_out(target, drafter, home):
    prompts = [answer.tokens[answer.top_probs[:, 0] == 0].tolist() for answer in held_out(home)]
    llm = specjax.LLM(target, speculative_config=with_default_drafts(target, model=drafter), max_num_seqs=4)
    results = llm.generate(
        [tiny.ids(prompt) for prompt in prompts], SamplingParams(temperature=0, max_tokens=24)
    )
    return SpeculationStats.total(result.outputs[0].stats for result in results)


@pytest.mark.parametrize("method", SHAPES)
def test_a_drafter_learns_and_the_engine_accepts_what_training_reported(
    target, home, arguments, capsys, caplog, method
):
    reduced = None if method == "dflash2" else 200
    result = train(capsys, arguments(method, method, draft_vocab_size=reduced))
    assert "accepted length" not in caplog.text and "vLLM" not in caplog.text
    published.assert_whole(config := json.loads((home / method / "config.json").read_text()))
    assert config.get("sample_from_anchor") == {"dflash": False, "dflash2": False, "dspark": True}.get(method)
    stats = decode_held_out(target, home / method, home)
    assert stats.mean_accepted_length > 1.3  # An untrained one has 1.0.
    assert stats.mean_accepted_length == pytest.approx(result["mean_accepted_length"], abs=0.12)
    head = weights(home / method).get("lm_head.weight")
    assert head.shape == (reduced, 64) if reduced else head is None
    header = yaml.safe_load((home / method / "README.md").read_text().split("---\n")[1])
    assert header["base_model"] == str(target)


def test_a_dflash_fills_in_as_vllm_needs_unless_its_run_began_otherwise(home, arguments, capsys, caplog):
    def trained(**shape):
        train(capsys, arguments("anchored", "dflash", drafter_config=json.dumps(one | shape), steps=1))
        return json.loads((home / "anchored" / "config.json").read_text())["sample_from_anchor"]

    one = {"num_hidden_layers": 1}
    assert trained(sample_from_anchor=True) and "which vLLM refuses" in caplog.text
    [record] = (home / "work" / "runs").glob("anchored-*/settings.json")
    # The first release made such a drafter by default, and noted no setting for it.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"drafter_config": one}))
    assert trained()


def test_a_drafter_that_learnt_nothing_is_named_in_a_warning_and_still_written(
    home, arguments, capsys, caplog
):
    shape = '{"num_hidden_layers": 1, "sliding_window": null}'
    result = train(capsys, arguments("idle", "dflash", drafter_config=shape, steps=1, learning_rate=1e-9))
    [message] = [message for message in caplog.messages if "accepted length" in message]
    assert str(home / "idle") in message and f"{result['mean_accepted_length']:.2f}" in message
    published.assert_whole(json.loads((home / "idle/config.json").read_text()))


def test_an_mtp_layer_learns_and_brings_its_target(target, arguments, capsys, tmp_path):
    result = train(capsys, arguments("mtp", "mtp", taps=None, out=tmp_path / "mtp", work=tmp_path / "work"))
    stats = decode_held_out(target, tmp_path / "mtp", tmp_path)
    assert 1.3 < stats.mean_accepted_length == pytest.approx(result["mean_accepted_length"], abs=0.12)
    assert {name.split(".")[0] for name in weights(tmp_path / "mtp")} == {"mtp"}
    assert specjax.LLM(tmp_path / "mtp")._loaded.files.name == str(target)
    assert "Remove taps" in run(capsys, arguments("tapped", "mtp"))[2]


@pytest.mark.parametrize("name", tiny.crossed(["qwen3.5-moe", "deepseek"], quick=[("qwen3.5-moe",)]))
def test_fine_tuning_starts_from_the_targets_own_layer(name, arguments, capsys, tmp_path):
    folder = tiny.save_tokenizer(own_drafters.with_mtp(name, tmp_path / "target")[0])
    options = {
        "taps": None,
        "out": tmp_path / "mtp",
        "work": tmp_path / "work",
        "answers": 8,
        "max_num_seqs": 4,
    }
    result = train(capsys, arguments("", "mtp", folder, steps=2, optimizer="adamw", **options))
    before, after = weights(folder), weights(tmp_path / "mtp")
    changes = [np.abs(x.astype(float) - before[key]).max() for key, x in after.items()]
    assert min(changes) > 0 and max(changes) < 0.02 and result["loss"] > 0
    released, tuned = (
        own_drafters.our_logits(folder, method="mtp"),
        own_drafters.our_logits(folder, model=tmp_path / "mtp"),
    )
    assert np.median(np.abs(released - tuned)) < 0.02


def test_a_slim_drafter_converts_to_the_whole_one(target, home, arguments, capsys):
    train(capsys, arguments("eagle3", draft_vocab_size=200, slim=True))
    assert not {"embed_tokens.weight", "lm_head.weight"} & set(weights(home / "eagle3"))
    slim = decode_held_out(target, home / "eagle3", home)
    convert = ["convert", str(home / "eagle3"), str(home / "whole"), "--to", "speculators"]
    assert run(capsys, convert)[0] == 0
    assert decode_held_out(target, home / "whole", home) == slim
    train(capsys, arguments("eagle3", draft_vocab_size=200))
    np.testing.assert_equal(weights(home / "whole"), weights(home / "eagle3"))
    assert "would overwrite" in run(capsys, convert)[2]
    assert "cannot express the method" in run(capsys, [*convert[:2], str(home / "z"), "--to", "zlab"])[2]


@pytest.mark.slow
def test_zlabs_layout_and_starting_from_another_drafter(target, home, arguments, capsys, tmp_path):
    options = {
        "taps": "0,1",
        "work": tmp_path / "work",
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "hard_labels": True,
    }
    first = train(capsys, arguments("zlab", "dflash", format="zlab", **options))
    config = json.loads((home / "zlab/config.json").read_text())
    published.assert_whole(config)
    assert (config["block_size"], config["dflash_config"]["target_layer_ids"]) == (4, [-1, 0])
    assert decode_held_out(target, home / "zlab", tmp_path).mean_accepted_length > 1.1
    options |= {"steps": 1, "learning_rate": 1e-9, "init": home / "zlab"}
    second = train(capsys, arguments("heir", "dflash", format="zlab", **options))
    assert second["mean_accepted_length"] == pytest.approx(first["mean_accepted_length"], abs=0.05)


def test_the_answers_hold_the_targets_states_and_probabilities(home, arguments, oracle, capsys):
    train(capsys, arguments("eagle3", draft_vocab_size=200))
    corpus = Corpus(sorted((home / "work/answers").glob("0*.safetensors")))
    assert len(corpus) == 130
    for answer in (corpus[0], corpus[129], held_out(home)[3]):
        output = oracle(torch.tensor(answer.tokens[None, :-1]), output_hidden_states=True)
        np.testing.assert_allclose(
            answer.features[:-1, :128], torch.cat(output.hidden_states[:2], 2)[0], atol=0.05
        )
        rows = np.flatnonzero(answer.top_probs[:, 0])
        probs = softmax(output.logits[0].numpy(), axis=1)[rows - 1]
        np.testing.assert_allclose(
            answer.top_probs[rows], np.take_along_axis(probs, answer.top_ids[rows], 1), atol=0.03
        )
        np.testing.assert_allclose(answer.top_probs[rows], -np.sort(-probs)[:, :20], atol=0.03)

    rows = Rows(corpus, np.arange(tiny.VOCAB), seed=0)
    assert sum((rows.whole(i).remaining > 0).sum() for i in range(len(rows))) == sum(
        (a.top_probs[:, 0] > 0).sum() - 1 for a in corpus
    )
    row = rows.sampled(5, 8)
    anchors = row.texts.anchors[row.remaining > 0]
    assert len(set(anchors)) == len(anchors) > 0
    assert (row.top_probs[anchors, 0] > 0).all() and (row.texts.positions[anchors + 1] > 0).all()


def test_a_killed_run_resumes_to_the_same_loss(home, arguments, capsys):
    options = {"steps": 80, "report_every": 10}
    whole = train(capsys, arguments("unbroken", **options))
    options["work"] = home / "killed-work"
    for moment in ("Answers: shard 1", "Step 20"):
        with start(arguments("killed", **options)) as process:
            assert any(line.startswith(moment) for line in process.stderr)
            process.kill()
    assert not (home / "killed").exists()
    resumed, log = finish(start(arguments("killed", **options)))
    assert "Resuming after step" in log and "Step 80" in log and "Answers" not in log
    assert resumed["loss"] == whole["loss"]
    np.testing.assert_equal(weights(home / "killed"), weights(home / "unbroken"))


@pytest.mark.slow
def test_two_processes_and_two_devices_match_one(home, arguments, capsys):
    options = {"method": "dspark", "steps": 12, "report_every": 6}
    one = train(capsys, arguments("one", **options))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = options | {"work": home / "shared-work", "coordinator": address, "num_processes": 2}
    processes = [start(arguments("two", **shared, process_id=index)) for index in range(2)]
    try:
        results = [finish(process)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    # The two processes' checkpoint, resumed by one with two devices.
    shutil.rmtree(home / "two")
    results.append(
        finish(start(arguments("two", **options, work=home / "shared-work"), JAX_NUM_CPU_DEVICES="2"))[0]
    )
    assert [result["loss"] for result in results] == pytest.approx([one["loss"]] * 3, rel=1e-4)
    for name, values in weights(home / "one").items():
        np.testing.assert_allclose(
            weights(home / "two")[name].astype(float), values.astype(float), rtol=0.02, atol=0.01
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "eagle"}, "Did you mean 'eagle3'"),
        ({"prompts": "gsm8k"}, "is not a file"),
        ({"taps": "1,7"}, "the target has 2 layers"),
        ({"taps": "one"}, "taps='one' is not valid"),
        ({"drafter_config": '{"num_layers": 2}'}, "Did you mean 'num_hidden_layers'"),
        ({"drafter_config": '{"num_key_value_heads": 3}'}, "must divide"),
        ({"format": "zlab"}, "cannot express the method eagle3"),
        (
            {"method": "dflash", "format": "zlab", "draft_vocab_size": 50},
            "cannot express this drafter's draft_vocab_size",
        ),
        ({"method": "dflash2", "draft_vocab_size": 50}, "Remove draft_vocab_size"),
        ({"max_model_len": 10}, "at least two different prompts"),
        ({"max_model_len": 500}, "exceeds the model's 128"),
        ({"num_processes": 2}, "Give coordinator"),
        ({"chat_template": "absent.jinja"}, "Cannot read --chat-template"),
        ({"steps": 0}, "steps=0 is not valid"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, capsys, tmp_path, changes, message):
    status, _, err = run(capsys, arguments("x", out=tmp_path / "out", work=tmp_path / "work", **changes))
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in err


def test_other_settings_or_files_are_never_overwritten(target, arguments, capsys):
    train(capsys, arguments("eagle3", draft_vocab_size=200))
    assert "draft_vocab_size=200, not 100" in run(capsys, arguments("eagle3", draft_vocab_size=100))[2]
    assert "max_tokens=24, not 30" in run(capsys, arguments("other", max_tokens=30))[2]
    assert "would overwrite" in run(capsys, arguments("x", out=target))[2]
    namesake = shutil.copytree(target, target.parent / "elsewhere" / "eagle3")
    assert "would overwrite" in run(capsys, arguments("x", out=namesake, draft_vocab_size=200))[2]


def test_a_chat_template_shapes_the_prompts_and_identifies_the_work(target, arguments, capsys, tmp_path):
    template, file = "{# A comment. #}\n<{{ messages[0].content }}>", tmp_path / "template.jinja"
    file.write_text(template)

    def command(chat_template):
        folders = {"out": tmp_path / "out", "work": tmp_path / "work"}
        return arguments("", answers=8, steps=1, draft_vocab_size=200, chat_template=chat_template, **folders)

    first = train(capsys, command(file))
    answer = Corpus([tmp_path / "work/answers/held-out.safetensors"])[0]
    prompt = answer.tokens[answer.top_probs[:, 0] == 0].tolist()
    assert re.fullmatch(r"<[a-z ]+>", Tokenizer.load(Checkpoint.open(str(target))).decode(prompt))
    assert train(capsys, command(template)) == first  # The same text resumes, wherever it comes from.
    assert textwrap.indent(template, "    ").lstrip() in (tmp_path / "out/README.md").read_text()
    file.write_text(template.replace("A comment", "Another comment"))
    for other in (file, None):
        assert "was made with chat_template=" in run(capsys, command(other))[2]


def test_a_work_folder_of_the_first_release_resumes(home, arguments, capsys):
    first = train(capsys, arguments("eagle3", draft_vocab_size=200))
    for record in (home / "work/answers/settings.json", *(home / "work/runs").glob("eagle3-*/settings.json")):
        settings = json.loads(record.read_text())
        del settings["chat_template"]  # That release had no such setting.
        record.write_text(json.dumps(settings))
    assert train(capsys, arguments("eagle3", draft_vocab_size=200)) == first


def test_sources_take_turns_and_held_out_prompts_never_train():
    big, small = [(1, i) for i in range(50)] * 2, [(2, 0), (2, 1), (2, 2)]
    once, held = split_prompts([big, small], None, seed=0)
    assert len(held) == 5 and sorted(once + held) == sorted({*big, *small})
    turns, _ = split_prompts([big, big, small], 300, seed=0)
    assert [ids[0] for ids in turns] == [1, 1, 2] * 100 and not set(turns) & set(held)
    assert len(set(turns[:30])) == 23  # A source that is named twice goes on, and does not repeat itself.


def test_the_losses_are_the_published_ones():
    rng = np.random.default_rng(0)
    logits, p, label, score = (
        rng.normal(size=(5, 9)),
        rng.dirichlet(np.ones(9), 5),
        rng.integers(9, size=5),
        rng.normal(size=5),
    )
    order = np.argsort(-p)
    guess, truth = Guess(logits, score), losses.Truth(label, order, np.take_along_axis(p, order, 1))
    log_q = log_softmax(logits, axis=1)
    hard, l1 = -log_q[range(5), label], np.abs(np.exp(log_q) - p).sum(axis=1)
    bce = -(1 - l1 / 2) * np.log(expit(score)) - l1 / 2 * np.log(expit(-score))
    np.testing.assert_allclose(losses.cross_entropy(guess, truth), -(p * log_q).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(losses.hard_cross_entropy(guess, truth), hard, rtol=1e-5)
    np.testing.assert_allclose(dspark.acceptance_loss(guess, truth), 0.1 * hard + 0.9 * l1 + bce, rtol=1e-5)
