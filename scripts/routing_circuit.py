"""The circuit by which a mixture's model picks its rules: python scripts/routing_circuit.py MODEL

Edges and heads are chosen on 128 pairs, and every figure is of 128 others.
"""

import sys

import mwi

model = mwi.load(sys.argv[1])
world = mwi.world(model.card["world"])


def task(seed: int) -> tuple:
    pairs = world.pairs(128, seed, settling=True)
    own = (world.only_in(name, *pairs) for name in ("nomidflip", "classic"))
    return *pairs, mwi.logit_difference(model, *own)


finding, testing = task(0), task(2)
edges = mwi.patch_edges(model, *finding)
print(edges.top(20).df)
print("EAP-IG against exact scores:", mwi.patch_edges(model, *testing).error(100))
print(mwi.faithfulness_curve(model, edges, *testing, sizes=[0.01, 0.1]).df)

sent = edges.df.groupby(edges.df["edge"].str.partition("->")[0])["score"].sum().filter(like=".h")
heads = [(int(name[1]), int(name[4])) for name in sent.nlargest(3).index]
patched = mwi.patch(model, *testing, heads=heads)
gap = patched.source - patched.before
print(patched.df.set_index(["layer", "head"])[["change", "change_low", "change_high"]] / gap)
