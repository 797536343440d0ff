"""Dense Qwen3: Llama with a norm on each query and key head."""

from pydantic import PositiveInt

from specjax.layers.config import DecoderConfig
from specjax.models.llama import Llama


class Qwen3Config(DecoderConfig):
    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 32768


class Qwen3(Llama):
    config_class = Qwen3Config
    qk_norm = True
