"""llama.cpp as a contender, through its C API so that no Python sampler or tokenizer is on its clock."""

import ctypes
from collections.abc import Iterator, Sequence

import llama_cpp as api
import numpy as np
from gguf_export import export

from specjax_kernels.cpu.library import thread_count

CONTEXT = 2048

_silence = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_silence, ctypes.c_void_p())
api.llama_backend_init()


class LlamaCpp:
    def __init__(self, model: str, kind: str, flash_attention: bool) -> None:
        handle = api.llama_model_load_from_file(bytes(export(model, kind)), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(handle, options)
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(handle))
        self._batch = api.llama_batch_init(CONTEXT, 0, 1)
        self.length = 0

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length)
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, self.length, -1)

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Append tokens, and return a view of the logits of the last `outputs`."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self.length + i, i >= len(tokens) - outputs
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.length += len(tokens)
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), (outputs, self._vocab))

    def blocks(
        self, prompt: Sequence[int], drafter: "LlamaCpp | None" = None, num_drafts: int = 0, p_min: float = 0
    ) -> Iterator[list[int]]:
        """Greedy output, a round at a time. Like its server, it stops drafting at a token below `p_min`."""
        text = list(prompt)
        self.truncate(0)
        if drafter:
            drafter.truncate(0)
            drafter.feed(text)
        block = [int(self.feed(text)[0].argmax())]
        while True:
            yield block
            text += block
            self.truncate(len(text) - 1)
            draft: list[int] = []
            if drafter:
                drafter.truncate(len(text) - 1)
            while drafter and len(draft) < num_drafts:
                [logits] = drafter.feed((text + draft)[drafter.length :])
                if p_min and 1 / np.exp(logits - logits.max()).sum() < p_min:
                    break
                draft.append(int(logits.argmax()))
            chosen = self.feed([text[-1], *draft], len(draft) + 1).argmax(axis=1).tolist()
            block = chosen[: next((i for i, token in enumerate(draft) if token != chosen[i]), len(draft)) + 1]
