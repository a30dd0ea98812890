"""Continuing prompts of any lengths with a Hugging Face model's own `generate`."""

from __future__ import annotations

from typing import Any

import torch

from mwi import inputs
from mwi.cleanup import tool
from mwi.inputs import prompts, tokenizing
from mwi.inputs.batches import Batch


@tool
def generate(model: Any, given: Any, options: dict[str, Any]) -> Any:
    if not hasattr(model.module, "generate"):
        raise TypeError(f"a {type(model.module).__name__} has no generate")
    mask = options.pop("attention_mask", None)
    text = prompts.whole(model, given if mask is None else prompts.prompts(model, given, mask=mask))
    batch = Batch.of(text, torch.arange(len(text)))
    # New tokens are added on the right, so the padding moves to the left.
    order = batch.mask.byte().argsort(dim=1, stable=True)
    tokens, real = (x.gather(1, order).to(inputs.device(model)) for x in (batch.tokens, batch.mask))
    if (padding := tokenizing.padding_token(model)) is not None:
        options.setdefault("pad_token_id", padding)
        tokens = tokens.masked_fill(~real, padding)
    with batch.as_running(), inputs.without_dropout(model):
        made = model.module.generate(tokens, attention_mask=real.long(), **options)
    one = tokenizing.is_text(given)
    is_text = one or (isinstance(given, list | tuple) and tokenizing.is_text(given[0]))
    if not (is_text and isinstance(made, torch.Tensor)):
        return made
    texts = tokenizing.tokenizer_of(model).batch_decode(made, skip_special_tokens=True)
    return texts[0] if one and len(texts) == 1 else texts
