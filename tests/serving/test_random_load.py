"""`specjax bench --endpoint` on the random data set."""

import json


def test_each_protocol_sends_new_prompts_of_exact_lengths(run, server):
    lengths = "--random-input-len 40 --random-prefix-len 16 --max-tokens 5 --num-prompts 3 --repeats 2"
    for seed, url in enumerate((server.grpc, server.http), 9000):
        before = server.metrics()["vllm:prefix_cache_hits_total"]
        args = "--endpoint", url, "--api-key", "secret", "--seed", seed, "--concurrency", "1,1", "--json"
        out, err = run("bench", "--dataset", "random", *lengths.split(), *args)
        levels = json.loads(out)["levels"]
        assert [(x["failures"], x["prompt_tokens"], x["output_tokens"]) for x in levels] == [(0, 336, 30)] * 2
        # Each request but the first finds the prefix in the cache, and nothing after it.
        assert server.metrics()["vllm:prefix_cache_hits_total"] - before == 11 * 16 and err == ""


def test_outputs_that_end_early_and_a_missing_tokenizer_are_reported(run, server, model):
    args = (
        "bench",
        "--dataset",
        "random",
        "--endpoint",
        server.http,
        "--api-key",
        "secret",
        "--input-len",
        "9",
    )
    stops = "--stop-token-ids", "7", "--logit-bias", '{"7": 100}'
    assert "24 outputs ended early" in run(*args, *stops, "tiny", "--tokenizer", model).err
    assert "--tokenizer" in run(*args, "/absent", status=2).err
