"""Model files for llama.cpp."""

import json
from pathlib import Path

import gguf
import numpy as np

from specjax.checkpoint import Checkpoint
from specjax.checkpoint.files import cache_folder
from specjax.layers.config import DecoderConfig


def export(model: str, kind: str) -> Path:
    """A SmolLM2 checkpoint as F16, Q8_0 or Q4_0 GGUF. Kept for the next run."""
    path = cache_folder() / "gguf" / f"{model.strip('/').replace('/', '--')}.{kind}.gguf"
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
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab := tokenizer["model"]["vocab"], key=vocab.get)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    paired = np.arange(config.head_size).reshape(2, -1).T.ravel()  # Its RoPE turns neighbouring rows.
    for name, info in checkpoint.tensors.items():
        values = info.read().astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, config.head_size, config.hidden_size)[:, paired].reshape(info.shape)
        wanted = "Q8_0" if kind == "Q4_0" and "embed" in name else kind  # A tied table is the head too.
        number = gguf.GGMLQuantizationType[wanted if values.ndim > 1 else "F32"]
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
