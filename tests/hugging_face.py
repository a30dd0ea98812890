"""A small model for each way of telling positions, and what plain hooks do to one prompt alone."""

import contextlib

import numpy as np
import torch
import transformers

VOCAB, D, HEADS, LAYERS = 30, 32, 4, 2
_COMMON = {"vocab_size": VOCAB, "hidden_size": D, "num_hidden_layers": LAYERS}
_COMMON |= {"num_attention_heads": HEADS, "max_position_embeddings": 32, "initializer_range": 0.3}
_COMMON |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
_GATED = {"intermediate_size": 24, "num_key_value_heads": 2}
_LLAMA = ("model.layers", "self_attn.o_proj", "mlp.down_proj")
FAMILIES = {
    # The options; and the paths of the layers, and of what reads a layer's heads and its neurons.
    "gpt2": ({"n_inner": 24}, "transformer.h", "attn.c_proj", "mlp.c_proj"),
    "llama": (_GATED, *_LLAMA),
    "gemma3_text": (_GATED | {"head_dim": 6}, *_LLAMA),
    "gpt_neox": (
        {"intermediate_size": 24},
        "gpt_neox.layers",
        "attention.dense",
        "mlp.dense_4h_to_h",
    ),
    "opt": ({"ffn_dim": 24, "init_std": 0.3}, "model.decoder.layers", "self_attn.out_proj", "fc2"),
    "bert": (
        {"intermediate_size": 24},
        "bert.encoder.layer",
        "attention.output.dense",
        "output.dense",
    ),
}


class Alone:
    def __init__(self, family):
        options, self._layers, *readers = FAMILIES[family]
        self._paths = dict(zip(("z", "mlp_post"), readers, strict=True))
        config = transformers.AutoConfig.for_model(family, **_COMMON, **options)
        kind = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.module = getattr(transformers, kind).from_config(config).eval()

    @contextlib.contextmanager
    def hooked(self, site, layer, change):
        """`change` takes and returns `[pos, d]`."""
        module = self.module.get_submodule(f"{self._layers}.{layer}")

        def apply(acts):
            return change(acts.reshape(-1, acts.shape[-1]).clone()).reshape(acts.shape)

        if site == "resid_post":
            handle = module.register_forward_hook(
                lambda _, __, out: (
                    (apply(out[0]), *out[1:]) if isinstance(out, tuple) else apply(out)
                )
            )
        else:
            reader = module.get_submodule(self._paths[site])
            handle = reader.register_forward_pre_hook(lambda _, args: (apply(args[0]),))
        with handle:
            yield

    @torch.no_grad()
    def logits(self, prompt, site="resid_post", layer=0, change=lambda acts: acts):
        with self.hooked(site, layer, change):
            return self.module(torch.tensor([prompt])).logits[0]

    def acts(self, prompt, site, layer):
        seen = []
        self.logits(prompt, site, layer, lambda acts: seen.append(acts.clone()) or acts)
        return seen[0]


def encoded(prompts, side, spare=0):
    """As a tokenizer pads them."""
    width = max(map(len, prompts)) + spare

    def pad(row):
        room = width - len(row)
        return np.pad(row, (room, 0) if side == "left" else (0, room))

    rows = {"input_ids": prompts, "attention_mask": [[1] * len(prompt) for prompt in prompts]}
    return {key: torch.tensor(np.stack([pad(row) for row in part])) for key, part in rows.items()}
