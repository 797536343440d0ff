import pytest
import safetensors.numpy
import tiny
from published import weight

from specjax.bench.check import models
from specjax.checkpoint import tensor_shapes
from specjax.config import EngineConfig
from specjax.engine import model_spec

# Fewer KV heads than devices, and a vocabulary and a reduced one that no size divides.
SIZES = models.SMALL | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 263,
}


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A target, and a `speculative_config` for each kind of drafter. All have real files."""
    folder = tmp_path_factory.mktemp("family")
    target, drafters = models.write_configs(folder, SIZES)
    sizes = SIZES | {"attention_bias": True, "max_position_embeddings": 128}
    tiny.save_model(target, "qwen3", **sizes)
    tiny.save_model(folder / "draft_model", "qwen3", noise=0.1, **sizes)
    for name in ("eagle3", "dflash", "dflash2", "dspark"):
        plan = model_spec(EngineConfig(model=target, speculative_config=drafters[name], load_format="dummy"))
        tensors = {
            name: weight(name, shape) for name, shape in tensor_shapes(plan.drafter_spec.drafter).items()
        }
        tensors |= {"d2t": tiny.np.arange(131)} if name == "eagle3" else {}
        safetensors.numpy.save_file(tensors, folder / name / "model.safetensors")
    return target, {name: config | {"num_speculative_tokens": 3} for name, config in drafters.items()}
