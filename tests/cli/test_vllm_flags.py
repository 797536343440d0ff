"""Each flag and keyword of vLLM's works, gets a notice, or is refused with a reason."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

import specjax
from specjax import InputError, cli
from specjax.cli.serve import FLAGS, configs
from specjax.config import EngineConfig, SpeculativeConfig
from specjax.config.defaults import RequestDefaults
from specjax.drafters import named_method
from specjax_serving.settings import ServerConfig

RECORD = yaml.safe_load(Path(__file__).with_name("vllm_flags.yaml").read_text())
SERVE = typer.main.get_command(cli.app).commands["serve"]
REFUSAL = r"specjax does not support \S+\. [A-Za-z-].{20,}"


def recorded(*groups):
    """Each spelling of each flag in these groups, with its default."""
    for word in " ".join(RECORD[group] for group in groups).split():
        names, _, default = word.partition("=")
        yield from ((name if name[0] == "-" else f"--{name}", default) for name in names.split(","))


def parse(line):
    """The settings that a launch line gives."""
    flags = dict(SERVE.make_context("serve", shlex.split(line)).params)
    engine, server = configs(flags.pop("model"), flags)
    return engine.model_dump(exclude_unset=True) | server.model_dump(exclude_unset=True)


def outcome(line, caplog):
    """What comes of a launch line for the model M."""
    caplog.clear()
    try:
        settings = parse(line)
    except (InputError, typer.BadParameter) as error:
        assert "No such option" not in str(error), line
        return "refused" if re.match(REFUSAL, str(error)) else "bad value"
    assert settings["model"] == "M", line
    return "notice" if caplog.messages else "silent" if settings == parse("M") else "set"


def test_no_flag_is_unknown_or_dropped_in_silence(caplog):
    lines = {flag: f"{flag} M" for flag, _ in recorded("switches", "plain switches")}
    lines |= {flag: f"{flag} 7 M" for flag, _ in recorded("options")}
    lines |= {flag: f"M {flag} a b" for flag, _ in recorded("lists")}
    results = {flag: outcome(line, caplog) for flag, line in lines.items()}
    assert len(results) > 336
    assert [flag for flag, result in results.items() if result == "silent"] == ["--enable-prefix-caching"]
    # Only a setting that specjax has can find fault with the value.
    declared = {flag for param in SERVE.params for flag in param.opts} | {"--device-memory-utilization"}
    assert {flag for flag, result in results.items() if result == "bad value"} <= declared


def test_vllms_defaults_and_every_switch_that_is_off_pass(caplog):
    lines = [f"M {flag} {default}" for flag, default in recorded("options") if default]
    for flag in (flag for flag, _ in recorded("switches") if flag.startswith("--")):
        opposite = re.sub("^--(en|dis)able-", lambda m: "--disable-" if m[1] == "en" else "--enable-", flag)
        lines += [f"--no-{flag[2:]} M", *[f"{opposite} M"] * (opposite != flag)]
    assert [line for line in lines if outcome(line, caplog) in ("refused", "bad value")] == []


@pytest.mark.parametrize(
    "line",
    [
        "--masked-token-ids 1 2",
        "--watermark-config.key 5",
        "--tool-strict-level parameter",
        "--logprobs-mode processed_logits",
        "--quantization-config '{\"a\": 1}'",
        "--hf-config-path other",
        "--device-ids 0",
        "--max-tokenize-tokens 100",
        "--middleware auth.Check",
        "--ssl-ciphers HIGH",
        "--tokens-only",
        "--worker-cls my.Worker",
        "--data-parallel-rank 0",
        "-dp 4 -dpl 2",
        "-n 2",
    ],
)
def test_a_flag_that_changes_results_or_access_is_refused(line, caplog):
    assert outcome(f"M {line}", caplog) == "refused"


def test_values_that_change_nothing_pass_without_a_word(caplog):
    line = "M -dp 4 -dpl 4 --cpu-offload-gb 0.0 --kv-transfer-config {} --uds None --hf-token -q None"
    assert parse(line) == parse("M -dp 4") and parse("M -dpl 1") == parse("M") and not caplog.messages


def test_a_flag_for_what_specjax_always_does_is_not_called_idle(caplog):
    for name in [
        "request-id-headers",
        "server-load-tracking",
        "tokenizer-info-endpoint",
        "prompt-tokens-details",
    ]:
        parse(f"M --enable-{name} --disable-{name}")
        assert caplog.messages[-2:] == [
            f"--enable-{name} is not needed, as specjax always does this.",
            f"--disable-{name} has no effect in specjax.",
        ]


def test_other_spellings():
    settings = parse(
        "--served-model-name a b --model M --tensor-parallel 2 --kv-cache-memory=1G --disable-prefix-caching "
        "--tool-call-parser qwen3_json --load-format instanttensor --max-logprobs -1 -O 2"
    )
    assert settings.items() >= {
        "model": "M", "served_model_name": ["a", "b"], "tensor_parallel_size": 2, "load_format": "auto",
        "kv_cache_memory_bytes": 2**30, "enable_prefix_caching": False, "tool_call_parser": "hermes",
        "max_logprobs": 20,
    }.items()  # fmt: skip


def test_dotted_keys_nest_and_merge():
    settings = parse(
        """M --hf-overrides '{"text_config": {"rope_parameters": {"rope_type": "yarn"}}}'
        --hf-overrides.text_config.rope_parameters.factor 4.0 --hf_overrides.architectures+ A,B
        --hf-overrides.text_config.max_position_embeddings=128K"""
    )
    text = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 2**17}
    assert settings["hf_overrides"] == {"text_config": text, "architectures": ["A", "B"]}


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--enforce-eagre", "Did you mean --enforce-eager?"),
        ("--max-model-length", "Did you mean --max-model-len?"),
        ("--ssl-cert", "Did you mean --ssl-cert"),
        ("--zzzzzzzzzz", "See --help."),
    ],
)
def test_a_misspelt_flag(flag, advice):
    with pytest.raises(InputError, match=re.escape(f"No such option: {flag}. {advice}")):
        parse(f"M {flag} 1")


def test_automatic_tool_choice_needs_its_parser(caplog, tmp_path):
    (tmp_path / "c.yaml").write_text("enable-auto-tool-choice: true")
    for flag in ("--enable-auto-tool-choice", f"--config {tmp_path}/c.yaml"):
        with pytest.raises(
            InputError, match="no tool call parser 'granite', which --enable-auto-tool-choice"
        ):
            parse(f"M --tool-call-parser granite {flag}")
    for rest in ("", "--enable-auto-tool-choice --no-enable-auto-tool-choice"):
        assert outcome(f"M --tool-call-parser granite {rest}", caplog) == "notice"
    assert outcome("M --enable-auto-tool-choice --reasoning-parser granite", caplog) == "notice"
    for name in (
        "llama3_json",
        "llama4_json",
        "pythonic",
        "deepseek_v3",
        "deepseek_v31",
        "deepseek_v32",
        "glm45",
        "glm47",
        "mistral",
    ):
        assert parse(f"M --enable-auto-tool-choice --tool-call-parser {name}")["tool_call_parser"] == name


def test_deepseeks_tokenizer_mode_is_accepted(caplog):
    assert outcome("M --tokenizer-mode deepseek_v32", caplog) == "notice"


def test_every_key_of_the_speculative_config(caplog):
    settings = parse("""M -sc '{"method":"mtp","num_speculative_tokens":3,"moe_backend":"triton"}'""")
    assert settings["speculative_config"] == {"method": "mtp", "num_speculative_tokens": 3}
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("moe_backend has no effect")
    for key in set(RECORD["speculative keys"].split()) - SpeculativeConfig.model_fields.keys():
        assert outcome(f"M -sc.{key} 7", caplog) in ("notice", "refused"), key
    with pytest.raises(InputError, match="would not write"):
        SpeculativeConfig.of(rejection_sample_method="fly")
    for method, name in (("minimax_m3_mtp", "mtp"), ("[ngram]", "ngram")):
        assert named_method(SpeculativeConfig(method=method)).name == name


def test_llm_knows_every_flag_as_a_keyword(caplog):
    flags = [flag for flag, _ in recorded("switches", "plain switches", "options", "lists") if flag[1] == "-"]
    names = {flag[2:].replace("-", "_") for flag in flags} - {"device_memory_utilization"} | FLAGS.keys()
    assert names - {*EngineConfig.model_fields, *EngineConfig.ignored, *EngineConfig.unsupported} == set()
    for name in ServerConfig.model_fields.keys() - RequestDefaults.model_fields.keys() | {"middleware"}:
        assert EngineConfig.of(model="M", **{name: 7}) == EngineConfig(model="M")
        assert caplog.messages[-1] == f"{name} has no effect here, as it is for the server."


def test_the_keywords_of_an_offline_script(caplog):
    config = EngineConfig.of(
        model="M",
        **{"pipeline_parallel_size": 1, "cpu_offload_gb": 0, "runner": "generate", "enable_lora": False},
        **{"max_num_seqs": None, "gpu_memory_utilization": None, "max_model_len": -1, "tokenizer": None},
        **{
            "disable_log_stats": False,
            "allowed_local_media_path": "",
            "spec_method": "mtp",
            "spec_tokens": 3,
        },
    )
    assert (config.gpu_memory_utilization, config.max_model_len, caplog.messages) == (0.92, None, [])
    assert config.speculative_config == SpeculativeConfig(method="mtp", num_speculative_tokens=3)
    given = {"enable_chunked_prefill": True, "limit_mm_per_prompt": {"image": 5}, "enforce_eager": True}
    EngineConfig.of(model="M", **given)
    assert [message.split()[0] for message in caplog.messages] == list(given)
    with pytest.raises(InputError, match=r"does not support pipeline_parallel_size\. One server"):
        specjax.generate("/absent", "Hi", pipeline_parallel_size=2)
    with pytest.raises(InputError, match="Did you mean 'enforce_eager'"):
        specjax.LLM("/absent", enforce_eagre=True)
