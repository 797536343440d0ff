"""Runs `LLM` in a process of its own for `child_engine.py`. vLLM and specjax have the same offline interface.

The arguments are the package's name, the settings as JSON, and a file descriptor for the answers, since vLLM
logs to standard output. Each line of standard input is a job.
"""

import importlib
import json
import os
import sys
import time

if __name__ == "__main__":
    name, settings, descriptor = sys.argv[1:]
    package, answers = importlib.import_module(name), os.fdopen(int(descriptor), "w", buffering=1)
    llm = package.LLM(**json.loads(settings))
    if name == "specjax":
        llm.warm_up()
    print("{}", file=answers)
    for job in map(json.loads, sys.stdin):
        prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
        params = package.SamplingParams(temperature=0, max_tokens=job["max_tokens"])
        llm.reset_prefix_cache()
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        answer = {"seconds": seconds, "replies": [list(output.outputs[0].token_ids) for output in outputs]}
        if job["counts"]:
            answer["counts"] = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        print(json.dumps(answer), file=answers)
