"""A whole model as its embedding, blocks and unembedding, held to the model's own logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.anatomy import Anatomy, Layer, anatomy_of
from mwi.hooks.access.hooking import has_hooks
from mwi.hooks.access.kinds import described
from mwi.hooks.access.parts import close, undisturbed
from mwi.hooks.access.sites import Hookable
from mwi.hooks.engine.block import Block, State, Stream, precise
from mwi.hooks.engine.fused import Attention, fused


class Transformer:
    def __init__(self, anatomy: Anatomy, layers: Sequence[Layer]) -> None:
        self.anatomy, self.embedded = anatomy, anatomy.embedded
        self.blocks = [Block(parts) for parts in layers]

    def has(self, kind: str | None) -> bool:
        """Whether it computes this kind of site, in every layer."""
        return kind == "resid_pre" or all(kind in block.steps for block in self.blocks)

    @property
    def is_fused(self) -> bool:
        return all(isinstance(block.parts.attention, Attention) for block in self.blocks)

    def states(self, tokens: Int[Tensor, "game pos"]) -> Iterator[State]:
        x = self.embedded(tokens)
        for block in self.blocks:
            yield (state := block.state(resid_pre=x))
            x = state["resid_post"]

    def last_stream(self, tokens: Int[Tensor, "game pos"]) -> Stream:
        x = self.embedded(tokens)
        for block in self.blocks:
            x = block.state(resid_pre=x).spent()
        return x

    @tool
    def read(self, tokens: Int[Tensor, "game pos"], kind: str, layers: list[int]) -> list[Tensor]:
        states = islice(self.states(tokens), max(layers) + 1)
        acts = {layer: state[kind] for layer, state in enumerate(states) if layer in layers}
        return [acts[layer] for layer in layers]

    def logits(
        self, x: Stream, at: Int[Tensor, "game 1"] | None = None
    ) -> Float[Tensor, "game pos vocab"]:
        norm, unembedding, cap = self.anatomy.final_norm, self.anatomy.unembedding, self.anatomy.cap
        assert unembedding is not None
        x = x if at is None else x.take_along_dim(at[..., None], 1)
        logits = unembedding(norm(x) if norm else x)
        return precise(cap * (logits / cap).tanh() if cap else logits)

    def to_logits(self, written: Float[Tensor, " d"]) -> Float[Tensor, " vocab"]:
        """What a vector in the stream adds directly to each logit, before the last norm's scale."""
        norm, unembedding = self.anatomy.final_norm, self.anatomy.unembedding
        assert unembedding is not None
        written = precise(written).to(self.anatomy.like.device)
        if norm is not None:
            written = norm.measured.centred(written) * norm.measured.gain
        return precise(written.to(unembedding.matrix) @ unembedding.matrix)

    def gives(self, logits: Tensor, tokens: Int[Tensor, "1 pos"]) -> bool:
        try:
            return close(self.logits(self.last_stream(tokens)), logits)
        except TypeError:  # a part takes more than its one input, as BLOOM's MLP does
            return False


def transformer_of(model: Hookable, purpose: str) -> Transformer:
    """The general path, which calls the model's own submodules. Its wiring is not yet checked."""
    sites.hook_names(model)
    anatomy = anatomy_of(model)
    if not (anatomy and anatomy.family.sums and anatomy.is_causal and anatomy.unembedding):
        raise ValueError(
            f"{purpose} needs a transformer that predicts the next token from a sum of what its "
            f"layers write, and {described(model)} is not known to be one. The manual's page on "
            "models lists those that are"
        )
    return Transformer(anatomy, anatomy.layers)


@tool
def checked(model: Hookable, longest: Int[Tensor, "1 pos"], purpose: str) -> Transformer:
    """The fused pass if it gives the model's own logits on this input, or else the general path."""
    general = transformer_of(model, purpose)
    anatomy, n_pos = general.anatomy, longest.shape[1]
    with undisturbed(anatomy.model):
        logits = model(longest.to(inputs.device(model)))
    if anatomy.like.itemsize >= 4:  # in half precision, other arithmetic would round otherwise
        layers = [
            fused(parts, anatomy.attention_settings(index, n_pos), n_pos, anatomy.like)
            for index, parts in enumerate(anatomy.layers)
        ]
        if (quick := Transformer(anatomy, layers)).gives(logits, longest):
            return quick
    if not general.gives(logits, longest):
        reason = "computes something that is not in mwi's graph of it"
        raise ValueError(f"{described(model)} {'gives NaN' if logits.isnan().any() else reason}")
    return general


def shortcut(
    model: Hookable, longest: Int[Tensor, "1 pos"], kind: str | None
) -> Transformer | None:
    """For a tool that could also run the whole model under a hook at this kind of site."""
    precise_enough = all(weight.itemsize >= 4 for _, weight in model.named_parameters())
    if kind and precise_enough and sites.has_usual_sites(model) and not has_hooks(model):
        with suppress(ValueError):
            found = checked(model, longest, "a short cut")
            return found if found.has(kind) else None
    return None
