"""Record what the publishers' code makes of tiny random drafters, for test_published.py.

The packages pin other versions of transformers, and DeepSpec is a source checkout, so:

    pip install --no-deps dflash==0.1.0 speculators==0.9.0 specforge==0.2.0
    pip install pydantic-settings python-dotenv loguru
    TORCHDYNAMO_DISABLE=1 PYTHONPATH=tests/helpers:DEEPSPEC_FOLDER python tests/oracles/record.py [PATTERN]

With a pattern, only the cases whose names contain it are recorded again, and only their packages are needed.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import published
import safetensors.numpy
import tiny
import torch
from published import ANCHORS, DRAFT_VOCAB, LAYERS, NUM_DRAFTS
from transformers import DynamicCache, LlamaConfig, Qwen3Config

sys.modules["speculators.train.data"] = mock.MagicMock()  # It imports packages that only training needs.

BODY = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}
TAPS, MASK = [1, 4, 6], 3
IDS = torch.tensor([published.TEXT])


def body(style=Qwen3Config, layers=2, window=None, kinds=None, **more):
    if window:
        more |= {"use_sliding_window": True, "sliding_window": window}
        more |= {"layer_types": kinds or ["sliding_attention"] * layers}
    return style(**BODY | {"num_hidden_layers": layers} | more)


def places(count):
    return torch.arange(count)[None]


class Recorder:
    def __init__(self, folder):
        self.folder, self.cases, self.outputs = folder, {}, {}
        self.target = tiny.oracle(published.save_target(folder / "target"))
        self.states = self.target(IDS, output_hidden_states=True).hidden_states

    def features(self, indices):
        return torch.cat([self.states[index] for index in indices], dim=-1)

    def fill(self, case, model, drop=()):
        """What `save_pretrained` writes gets its weights by name. What it leaves out is the target's."""
        model.save_pretrained(self.folder / case)
        saved = safetensors.numpy.load_file(self.folder / case / "model.safetensors")
        shapes = {name: x.shape for name, x in saved.items() if name not in drop}
        borrowed = {
            "embed_tokens.weight": self.target.model.embed_tokens.weight,
            "lm_head.weight": self.target.lm_head.weight,
        }
        values = borrowed | {
            name: torch.tensor(published.weight(name, shape)) for name, shape in shapes.items()
        }
        model.load_state_dict(values, strict=False)
        config = json.loads((self.folder / case / "config.json").read_text())
        self.cases[case] = {"config": config, "tensors": shapes}
        return model.eval()

    def keep(self, key, at_anchor):
        self.outputs[key] = torch.stack([at_anchor(anchor) for anchor in ANCHORS]).numpy()

    def block(self, embed, anchor, size):
        return embed(torch.tensor([[published.TEXT[anchor]] + [MASK] * (size - 1)]))

    def speculators(self, kind, layer, **options):
        from speculators import SpeculatorModel, SpeculatorModelConfig

        layer._attn_implementation = "eager"
        about = {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": NUM_DRAFTS}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": None, "architectures": ["LlamaForCausalLM"]},
        }
        config = SpeculatorModelConfig.from_dict(
            {
                "speculators_model_type": kind,
                "speculators_config": about,
                "transformer_layer_config": layer,
                "draft_vocab_size": DRAFT_VOCAB,
            }
            | options
        )
        return SpeculatorModel.registered_model_class_from_config(config)(config)

    def speculators_eagle3(self, case, layer, taps=TAPS, steps=NUM_DRAFTS, **options):
        model = self.fill(
            case, self.speculators("eagle3", layer, eagle_aux_hidden_state_layer_ids=taps, **options)
        )
        logits = []
        model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
        features = self.features(taps or [2, LAYERS // 2, LAYERS - 3])
        model(features, IDS.roll(-1), torch.zeros_like(IDS), ttt_steps=steps)
        self.keep(case, lambda anchor: torch.stack([step[anchor - 1] for step in logits]))

    def speculators_block(self, case, kind, layer, sample_from_anchor, **options):
        skip = int(not sample_from_anchor)
        options |= {
            "aux_hidden_state_layer_ids": TAPS,
            "mask_token_id": MASK,
            "block_size": NUM_DRAFTS + skip,
        }
        model = self.fill(
            case, self.speculators(kind, layer, sample_from_anchor=sample_from_anchor, **options)
        )
        confidence, losses = {}, {}

        def logits(anchor):
            chosen = (places(IDS.shape[1]) == anchor).long()
            y, base, *_ = model._backbone_forward(
                self.features(TAPS), IDS, chosen, self.states[0], torch.zeros_like(IDS), max_anchors=1
            )
            y, base, previous = y[:, skip:], base[0, skip:], IDS[:, anchor : anchor + NUM_DRAFTS]
            if kind == "dflash":
                return base
            if kind == "dflash2":
                from speculators.models.dflash2.metrics import selector_training_candidates

                def score(ids):
                    return model.candidate_selector.score_candidates(base[None], y, previous, ids[None])[0]

                ids = base.topk(model.config.selector_top_k).indices
                trained, labels, _ = selector_training_candidates(ids, IDS[0, anchor + 1 :][:NUM_DRAFTS])
                losses[anchor] = torch.nn.functional.cross_entropy(score(trained), labels, reduction="none")
                return torch.full_like(base, -torch.inf).scatter(1, ids, score(ids))
            token = [model.markov_head.prev_embeddings(previous)] * model.config.confidence_head_with_markov
            confidence[anchor] = model.confidence_head(torch.cat([y, *token], dim=-1))[0]
            return base + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=y)[0]

        self.keep(case, logits)
        if confidence:
            self.keep(f"{case}/confidence", confidence.get)
        if losses:
            self.keep(f"{case}/selector loss", losses.get)

    def zlab(self, case, layers=(0, 3, 5), extras=None, **options):
        from dflash.model import DFlashDraftModel, extract_context_feature

        extras = (
            {"mask_token_id": MASK} | ({"target_layer_ids": list(layers)} if layers else {}) | (extras or {})
        )
        model = self.fill(
            case,
            DFlashDraftModel(
                body(num_target_layers=LAYERS, block_size=NUM_DRAFTS + 1, dflash_config=extras, **options)
            ),
        )
        features = extract_context_feature(self.states, model.target_layer_ids)

        def logits(anchor):
            block = self.block(self.target.model.embed_tokens, anchor, NUM_DRAFTS + 1) * extras.get(
                "input_embedding_scale", 1
            )
            y = model(
                position_ids=places(anchor + NUM_DRAFTS + 1),
                noise_embedding=block,
                target_hidden=features[:, :anchor],
            )
            return model.compute_logits(y, self.target.lm_head)[0, 1:]

        self.keep(case, logits)

    def zlab2(self, case, extras, **options):
        """Besides the candidates after the true tokens, keep the drafts and lengths of a reply's rounds."""
        from dflash.model import DFlash2DraftModel, dflash_generate

        extras = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in TAPS]} | extras
        config = body(num_target_layers=LAYERS, block_size=NUM_DRAFTS + 1, dflash_config=extras, **options)
        model, head = self.fill(case, DFlash2DraftModel(config)), self.target.lm_head

        def logits(anchor):
            block = self.block(self.target.model.embed_tokens, anchor, NUM_DRAFTS + 1)
            y = model(
                position_ids=places(anchor + NUM_DRAFTS + 1),
                noise_embedding=block,
                target_hidden=self.features(TAPS)[:, :anchor],
            )[:, 1:]
            # As blocks of one row, the positions follow the true tokens. Their logits come as probabilities.
            _, ids, probs = model.propose(y[0, :, None], IDS[0, anchor : anchor + NUM_DRAFTS], head, 1)
            return torch.full((NUM_DRAFTS, tiny.VOCAB), -torch.inf).scatter(1, ids[:, 0], probs[:, 0].log())

        self.keep(case, logits)
        proposed, propose = [], model.propose
        model.propose = lambda *args: proposed.append(propose(*args)) or proposed[-1]
        target = tiny.oracle(published.save_guessable_target(self.folder / "guessable"))
        with mock.patch("dflash.model._cuda_time", lambda: 0):
            prompt, length = torch.tensor([published.PROMPT]), published.REPLY_LENGTH
            reply = dflash_generate(model, target, prompt, length, None, return_stats=True)
        self.outputs[f"{case}/lengths"] = np.array(reply.acceptance_lengths)
        self.outputs[f"{case}/rounds"] = np.array([x[0] for x, *_ in proposed if x.shape[1] == NUM_DRAFTS])

    def specforge_eagle3(self, case, taps=(2, LAYERS // 2, LAYERS - 3), **options):
        from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

        model = LlamaForCausalLMEagle3(
            body(LlamaConfig, 1, draft_vocab_size=DRAFT_VOCAB, max_position_embeddings=64, **options)
        )
        self.fill(case, model, drop=["embed_tokens.weight"])
        length = IDS.shape[1]
        causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
        state, cache, logits = model.project_hidden_states(self.features(taps)), [[], []], []
        for step in range(NUM_DRAFTS):
            state = model.backbone(
                model.embed_input_ids(IDS.roll(-1 - step)), state, cache, causal, places(length)
            )
            logits.append(model.compute_logits(state)[0])
        self.keep(case, lambda anchor: torch.stack([step[anchor - 1] for step in logits]))

    def specforge_dspark(self, case):
        from specforge.modeling.draft.dspark import DSparkDraftModel

        extras = {
            "mask_token_id": MASK,
            "target_layer_ids": [tap - 1 for tap in TAPS],
            "projector_type": "dspark",
            "markov_rank": 16,
            "enable_confidence_head": True,
        }
        model = self.fill(
            case,
            DSparkDraftModel(body(num_target_layers=LAYERS, block_size=NUM_DRAFTS, dflash_config=extras)),
        )

        def logits(anchor):
            block = self.block(self.target.model.embed_tokens, anchor, NUM_DRAFTS)
            y = model(
                position_ids=places(anchor + NUM_DRAFTS),
                noise_embedding=block,
                target_hidden=self.features(TAPS)[:, :anchor],
            )
            return model.markov_head.apply_block_logits(
                self.target.lm_head(y)[:, None],
                token_ids=IDS[:, None, anchor : anchor + NUM_DRAFTS],
                hidden_states=y[:, None],
            )[0, 0]

        self.keep(case, logits)

    def deepspec_block(self, case, **heads):
        from deepspec.modeling.dspark.common import extract_context_feature
        from deepspec.modeling.dspark.qwen3 import Qwen3DSparkModel

        layers = [tap - 1 for tap in TAPS]
        config = body(
            num_target_layers=LAYERS,
            block_size=NUM_DRAFTS,
            mask_token_id=MASK,
            num_anchors=8,
            target_layer_ids=layers,
            attn_implementation="sdpa",
            **heads,
        )
        model, confidence = self.fill(case, Qwen3DSparkModel(config)), {}
        features = extract_context_feature(self.states, layers)

        def logits(anchor):
            block, previous = (
                self.block(model.embed_tokens, anchor, NUM_DRAFTS),
                IDS[:, anchor : anchor + NUM_DRAFTS],
            )
            y = model._forward_backbone(
                position_ids=places(anchor + NUM_DRAFTS),
                noise_embedding=block,
                target_hidden_states=features[:, :anchor],
            )
            if model.markov_head is None:
                return model.compute_logits(y)[0]
            confidence[anchor] = model.predict_confidence_step(y, previous)[0]
            return model.markov_head.apply_block_logits(
                model.compute_logits(y)[:, None], token_ids=previous[:, None], hidden_states=y[:, None]
            )[0, 0]

        self.keep(case, logits)
        if confidence:
            self.keep(f"{case}/confidence", confidence.get)

    def deepspec_eagle3(self, case):
        from deepspec.modeling.dspark.common import extract_context_feature
        from deepspec.modeling.eagle3.qwen3 import Qwen3Eagle3Model

        layers = [0, 1, 3, 4, 6]
        config = body(
            layers=1,
            num_target_layers=LAYERS,
            target_layer_ids=layers,
            ttt_length=7,
            step_loss_decay=0.8,
            attn_implementation="sdpa",
        )
        model, features = (
            self.fill(case, Qwen3Eagle3Model(config)),
            extract_context_feature(self.states, layers),
        )

        def logits(anchor):
            cache = DynamicCache()
            states = [
                model.extend_draft_cache(features[:, :anchor], IDS[:, 1 : anchor + 1], places(anchor), cache)
            ]
            for at in range(anchor, anchor + NUM_DRAFTS - 1):
                states.append(
                    model.extend_draft_cache(states[-1], IDS[:, at + 1 : at + 2], torch.tensor([[at]]), cache)
                )
            return model.compute_logits(torch.cat(states, dim=1))[0]

        self.keep(case, logits)


def record(r):
    r.speculators_eagle3("speculators-eagle3", body(LlamaConfig, 1), norm_before_residual=True)
    r.speculators_eagle3(
        "speculators-eagle3-default-taps", body(LlamaConfig, 1), None, draft_vocab_size=tiny.VOCAB
    )
    r.speculators_eagle3(
        "speculators-eagle3-norm-before-fc",
        body(layers=1, attention_bias=True),
        norm_before_fc=True,
        norm_output=True,
    )
    r.speculators_eagle3("speculators-eagle3-fc-norm-two-layers", body(), [0, 2, 3, 7], fc_norm=True)
    # Its training mask windows the first step as inference does, but not the later ones.
    r.speculators_eagle3("speculators-eagle3-window", body(layers=1, window=9), steps=1)
    r.speculators_block("speculators-dflash", "dflash", body(), False)
    mixed = ["sliding_attention", "full_attention"]
    r.speculators_block(
        "speculators-dflash-mixed-masks",
        "dflash",
        body(window=64, kinds=mixed),
        True,
        draft_vocab_size=tiny.VOCAB,
    )
    r.speculators_block(
        "speculators-dflash-non-causal", "dflash", body(window=64), False, sliding_window_non_causal=True
    )
    r.speculators_block("speculators-dspark", "dspark", body(), True, markov_rank=16)
    r.speculators_block(
        "speculators-dspark-gated",
        "dspark",
        body(window=64),
        True,
        markov_rank=16,
        markov_head_type="gated",
        confidence_head_with_markov=False,
    )
    r.speculators_block(
        "speculators-dspark-rnn", "dspark", body(), True, markov_rank=16, markov_head_type="rnn"
    )
    r.zlab("zlab")
    r.zlab("zlab-default-taps-window", None, window=7, kinds=mixed)
    r.zlab("zlab-non-causal-window", window=3, is_causal=False)
    r.zlab(
        "zlab-scales-last-layer",
        (2, LAYERS - 1),
        {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0},
        is_causal=True,
    )
    selector = {"selector_rank": 8, "selector_top_k": 3}
    r.zlab2("zlab-dflash2", selector | {"conv_kernel_size": 2, "conv_group_size": 16}, window=7)
    r.zlab2(
        "zlab-dflash2-three-taps-scales",
        selector
        | {
            "conv_kernel_size": 3,
            "conv_group_size": 4,
            "output_multiplier": 0.7,
            "final_logit_softcapping": 9.0,
        },
        window=7,
        is_causal=False,
    )
    r.speculators_block(
        "speculators-dflash2",
        "dflash2",
        body(window=64),
        False,
        draft_vocab_size=tiny.VOCAB,
        selector_rank=24,
        selector_top_k=64,
    )
    r.specforge_eagle3("specforge-eagle3")
    r.specforge_eagle3(
        "specforge-eagle3-options",
        TAPS,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in TAPS]},
        fc_norm=True,
    )
    r.specforge_dspark("specforge-dspark")
    r.deepspec_block("deepspec-dflash", markov_rank=0, enable_confidence_head=False)
    for kind in ("vanilla", "gated", "rnn"):
        r.deepspec_block(
            f"deepspec-dspark-{kind}",
            markov_rank=16,
            markov_head_type=kind,
            enable_confidence_head=True,
            confidence_head_with_markov=True,
        )
    r.deepspec_eagle3("deepspec-eagle3")


class Only:
    """A recorder that passes over the cases whose names lack `pattern`."""

    def __init__(self, recorder, pattern):
        self.recorder, self.pattern = recorder, pattern

    def __getattr__(self, kind):
        record = getattr(self.recorder, kind)
        return lambda case, *args, **options: self.pattern in case and record(case, *args, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        recorder = Recorder(Path(scratch))
        if pattern := "".join(sys.argv[1:]):
            recorder.cases, recorder.outputs = (
                published.cases(),
                dict(np.load(published.FOLDER / "outputs.npz")),
            )
        record(Only(recorder, pattern))
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in recorder.cases.items()]
    (published.FOLDER / "cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez(published.FOLDER / "outputs.npz", **recorder.outputs)
