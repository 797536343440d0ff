"""Tiny targets with the drafters that they are released with: an MTP layer, or Gemma's assistant."""

import copy

import families
import tiny
import torch
import transformers
from transformers.modeling_layers import MtpModel

from specjax.bench.drafts import draft_logits
from specjax.config import EngineConfig
from specjax.engine import load_model

TEXT, ANCHORS, NUM_DRAFTS = tiny.random_tokens(48), (3, 37), 4


def states_of(model, length):
    return model(torch.tensor([TEXT[:length]]), output_hidden_states=True, use_cache=False).hidden_states


def chain(first_states, forward, head):
    """Row i pairs a state with token i + 1. Each step adds a row, whose state is the last row's output."""
    logits = []
    for anchor in ANCHORS:
        states = first_states(anchor)
        for _ in range(NUM_DRAFTS):
            last = forward(torch.tensor([TEXT[1 : states.shape[1] + 1]]), states)[:, -1:]
            states = torch.cat([states, last], dim=1)
            logits.append(head(last)[0, 0])
    return torch.stack(logits).view(len(ANCHORS), NUM_DRAFTS, -1)


def with_mtp(name, folder, fused=False):
    """The release, and the draft logits of transformers' MtpModel."""
    model, is_qwen = families.build(name), "qwen" in name
    model.config.num_mtp_layers = 1
    if is_qwen:
        model.config.mtp_layer_types = ["full_attention"]
    oracle = MtpModel(model, 1)
    [layer] = oracle.layers
    layer.config._attn_implementation = "eager"
    families.randomise(layer, seed=1)
    oracle.requires_grad_(False).eval()
    renames = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "mtp_block": "layers.0",
        "post_norm": "norm",
    }
    prefix, renames = (
        ("mtp.", renames)
        if is_qwen
        else ("model.layers.2.", {"mtp_block.": "", "post_norm": "shared_head.norm"})
    )
    tensors = {}
    for key, tensor in layer.state_dict().items():
        old = next((old for old in renames if key.startswith(old)), "")
        tensors[prefix + renames.get(old, "") + key.removeprefix(old)] = tensor
    if not is_qwen:
        tensors |= {
            f"{prefix}embed_tokens.weight": model.model.embed_tokens.weight,
            f"{prefix}shared_head.head.weight": model.lm_head.weight,
        }

    def forward(tokens, states):
        embedded = oracle.embed_tokens(tokens)
        if not is_qwen:  # vLLM's.
            embedded[:, 0] = 0
        positions = torch.arange(tokens.shape[1])[None]
        return oracle.forward_layer(
            0, states, positions.expand(3, 1, -1) if is_qwen else positions, None, inputs_embeds=embedded
        )

    families.save_release(name, model, folder, tensors if fused else families.one_by_one(tensors))
    return folder, chain(lambda anchor: states_of(model, anchor)[-1], forward, model.lm_head)


def with_assistant(name, folder, centroids):
    model = families.build(name)
    heads = {key: families.FAMILIES[name][2][key] for key in ("attention_k_eq_v",)}
    text = (
        families.SIZES
        | families.GEMMA
        | heads
        | {"hidden_size": 32, "intermediate_size": 48, "num_kv_shared_layers": 2}
    )
    config = transformers.Gemma4AssistantConfig(
        text_config=copy.deepcopy(text) | {"model_type": "gemma4_text"},
        backbone_hidden_size=64,
        use_ordered_embeddings=centroids,
        num_centroids=12,
        centroid_intermediate_top_k=4,
    )
    assistant = families.randomise(transformers.Gemma4AssistantForCausalLM(config), seed=1)
    assistant.save_pretrained(folder / "assistant")
    return families.save_release(name, model, folder / "target"), model, assistant


def our_logits(target, **config):
    speculative = {"num_speculative_tokens": NUM_DRAFTS, **config}
    loaded = load_model(EngineConfig(model=target, speculative_config=speculative, dtype="float32"))
    return draft_logits(loaded, TEXT, ANCHORS)[0]
