"""llama.cpp as a contender, through its C API so that no Python sampler or tokenizer is on its clock."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp as api
import numpy as np

from specjax.checkpoint import Checkpoint
from specjax.layers.config import DecoderConfig
from specjax_kernels.cpu.library import thread_count

CONTEXT = 2048

_silence = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_silence, ctypes.c_void_p())
api.llama_backend_init()


def export(model: str, kind: str) -> Path:
    """A Llama checkpoint as F16 or Q8_0 GGUF, without a tokenizer. Kept for the next run."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    path = root / "specjax" / "gguf" / f"{model.strip('/').replace('/', '--')}-{kind}.gguf"
    if path.exists():
        return path
    checkpoint = Checkpoint.open(model)
    config = DecoderConfig.read(checkpoint)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    for key, count in {
        "vocab_size": config.vocab_size,
        "context_length": config.context_length,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.kv_heads,
        "rope.dimension_count": config.head_size,
    }.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_float32("llama.rope.freq_base", config.rope.rope_theta)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_tokenizer_model("none")

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    paired = np.arange(config.head_size).reshape(2, -1).T.ravel()  # Its RoPE turns neighbouring rows.
    for name, info in checkpoint.tensors.items():
        values = info.read().astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, config.head_size, config.hidden_size)[:, paired].reshape(info.shape)
        number = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(
            f"{names[name.removesuffix('.weight')]}.weight", gguf.quantize(values, number), raw_dtype=number
        )
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path.with_suffix(".partial").rename(path)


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
        self, prompt: Sequence[int], drafter: "LlamaCpp | None" = None, depth: int = 0, p_min: float = 0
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
            while drafter and len(draft) < depth:
                [logits] = drafter.feed((text + draft)[drafter.length :])
                if p_min and 1 / np.exp(logits - logits.max()).sum() < p_min:
                    break
                draft.append(int(logits.argmax()))
            chosen = self.feed([text[-1], *draft], len(draft) + 1).argmax(axis=1).tolist()
            block = chosen[: next((i for i, token in enumerate(draft) if token != chosen[i]), len(draft)) + 1]
