"""Record a digest of the prompt that vLLM makes for DeepSeek-V3.2 from each seeded conversation.

With vLLM 0.35.0 installed:

    PYTHONPATH=tests/helpers python tests/oracles/record_deepseek_prompts.py
"""

import re
import textwrap
from pathlib import Path

from conversations import conversation, digest
from vllm.tokenizers import deepseek_v32_encoding as encoding
from vllm.tokenizers.deepseek_v32 import get_deepseek_v32_tokenizer

# vLLM's Python copy of DeepSeek's encoder has lost seven blank lines, which its Rust frontend has.
encoding.TOOLS_SYSTEM_TEMPLATE = re.sub(
    r"\n(?=You have|String and|If the|<\S+>\n\.\.\.|\{thinking_start|Here are)",
    "\n\n",
    encoding.TOOLS_SYSTEM_TEMPLATE,
)


class NoVocabulary:
    def get_added_vocab(self):
        return {}


def prompt(seed):
    messages, options = conversation(seed)
    return get_deepseek_v32_tokenizer(NoVocabulary()).apply_chat_template(messages, tokenize=False, **options)


if __name__ == "__main__":
    digests = " ".join(digest(prompt(seed)) for seed in range(300))
    Path(__file__).with_name("deepseek_prompts.txt").write_text(textwrap.fill(digests, 110) + "\n")
