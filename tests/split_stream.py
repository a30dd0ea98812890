"""The small GPT of `families` with an input of its own for every reader, written apart from mwi."""

import torch
import torch.nn.functional as F

from tests.families import D_HEAD, HEADS, LAYERS, WEIGHTS

W = {name: weight.double() for name, weight in WEIGHTS.items()}


def embedded(tokens):
    return W["tok_emb.weight"][tokens] + W["pos_emb"][:, : tokens.shape[1]]


def run(embedding, carried=lambda edge, writer, output: output):
    """The logits, and each writer's output. `carried` says what goes along each edge."""
    outputs, bias, n = {"input": embedding}, 0, embedding.shape[1]

    def read(reader, norm):
        x = bias + sum(carried(f"{name}->{reader}", name, out) for name, out in outputs.items())
        return F.layer_norm(x, x.shape[-1:], W[f"{norm}.weight"], W[f"{norm}.bias"])

    def linear(name, x, rows=slice(None)):
        return x @ W[f"{name}.weight"][rows].T + W[f"{name}.bias"][rows]

    for i in range(LAYERS):
        b, heads = f"blocks.{i}", {}
        for h in range(HEADS):
            own = slice(h * D_HEAD, (h + 1) * D_HEAD)
            q, k, v = (
                linear(f"{b}.attn.{part}", read(f"a{i}.h{h}<{part[0]}>", f"{b}.ln1"), own)
                for part in ("query", "key", "value")
            )
            scores = q @ k.mT / D_HEAD**0.5 + torch.full((n, n), -torch.inf).triu(1)
            heads[f"a{i}.h{h}"] = scores.softmax(2) @ v @ W[f"{b}.attn.proj.weight"][:, own].T
        outputs |= heads
        bias = bias + W[f"{b}.attn.proj.bias"]
        hidden = F.gelu(linear(f"{b}.mlp.0", read(f"m{i}", f"{b}.ln2")))
        outputs[f"m{i}"] = linear(f"{b}.mlp.2", hidden)
    return read("logits", "ln_f") @ W["head.weight"].T, outputs


def cut(clean, edges, replacements, pos=slice(None)):
    def carried(edge, writer, output):
        if edge in edges:
            output = output.clone()
            output[:, pos] = replacements[writer].expand_as(output)[:, pos]
        return output

    return run(embedded(clean), carried)[0]


def outputs(tokens):
    return run(embedded(tokens))[1]


def estimates(clean, corrupt, metric, shares):
    """`{edge: [game, pos]}`: the writer's difference times the mean gradient along that edge."""
    good, bad, found = outputs(clean), outputs(corrupt), {}
    for share in shares:
        taps = {}

        def carried(edge, writer, output, taps=taps):
            taps[edge] = torch.zeros_like(output, requires_grad=True)
            return output + taps[edge]

        metric(run(torch.lerp(bad["input"], good["input"], share), carried)[0]).sum().backward()
        for edge, tap in taps.items():
            writer = edge.partition("->")[0]
            term = ((good[writer] - bad[writer]) * tap.grad).sum(2) / len(shares)
            found[edge] = found.get(edge, 0) + term
    return found
