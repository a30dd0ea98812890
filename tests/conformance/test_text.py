"""Sentences, through real tokenizers. These skip where the models cannot be downloaded."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mwi
from tests import families
from tests.hugging_face import Alone

GPT2 = "distilbert/distilgpt2"
TEXTS = ["The capital of France is", "As every child learns at school, the capital of France is"]


def downloaded(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.parametrize(
    "name",
    [
        GPT2,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-uncased",
        "FacebookAI/xlm-roberta-base",
    ],
)
@pytest.mark.slow
def test_a_word_is_found_whole_however_it_is_split(name):
    tokenizer, net = downloaded(AutoTokenizer, name), Alone("gpt2").module
    net.config.vocab_size = len(tokenizer)
    model = mwi.wrap(net, tokenizer=tokenizer)
    text = mwi.prompts(model, ["Mary met Maryanne, and then Mary left", "We saw Mary and Zbigniew"])

    def words(mask):
        return [
            tokenizer.decode(row[at]).strip().lower()
            for row, at in zip(text.tokens, mask, strict=True)
        ]

    assert words(text.find(" Mary")) == ["mary mary", "mary"]
    assert torch.equal(text.find("Mary"), text.find(" Mary"))
    assert text.find(" Mary", occurrence=-1)[0].nonzero().item() > 4
    assert words(text.find([" and then", "Zbigniew"])) == ["and then", "zbigniew"]
    with pytest.raises(ValueError, match="prompt 1 has 'left' 0 times"):
        text.find("left")
    with pytest.raises(ValueError, match=r"is \d tokens"):
        mwi.logit_difference(model, " Zbigniew", " and")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wrapped", "bridge", "hooked"])
def test_sentences_of_unequal_length_give_what_each_gives_alone(kind):
    module, tokenizer = downloaded(AutoModelForCausalLM, GPT2), downloaded(AutoTokenizer, GPT2)
    if kind == "wrapped":
        model = mwi.wrap(module)
    elif kind == "bridge":
        from transformer_lens.model_bridge import TransformerBridge

        model = TransformerBridge.boot_transformers(GPT2, device="cpu")
    else:
        families.hooked_transformer()
        from transformer_lens import HookedTransformer

        model = HookedTransformer.from_pretrained(
            "distilgpt2", hf_model=module, tokenizer=tokenizer, device="cpu"
        )
    paris, rome = tokenizer(" Paris Rome").input_ids
    tokens = [
        tokenizer(text, return_tensors="pt").input_ids
        if kind == "wrapped"
        else model.to_tokens(text)
        for text in TEXTS
    ]
    wanted = torch.stack([model(each)[0, -1, [rome, paris]].diff()[0] for each in tokens]).detach()
    metric = mwi.logit_difference(model, " Paris", " Rome")
    found = mwi.patch(model, TEXTS, TEXTS, metric, heads=[(5, 0)]).before_by_game
    torch.testing.assert_close(found.float(), wanted, atol=2e-3, rtol=0)
    if kind == "wrapped":
        alone = [model.generate(text, max_new_tokens=3) for text in TEXTS]
        assert model.generate(TEXTS, max_new_tokens=3) == alone
        assert alone[0].startswith(TEXTS[0])
        return
    with pytest.raises(ValueError, match="game 0 seems to be padded"):
        mwi.activations(model, model.to_tokens(TEXTS), layers=[0])
    end = tokens[0].shape[1] - 1
    with mwi.steer(model, layer=4, site="mlp_out", mode="scale", strength=0, pos=-1):
        together, alone = model(TEXTS)[0, end], model(TEXTS[0])[0, -1]
    torch.testing.assert_close(together.log_softmax(0), alone.log_softmax(0), atol=2e-3, rtol=0)
