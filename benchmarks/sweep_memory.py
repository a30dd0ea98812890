"""Peak memory of large sweeps, each in a fresh process; in MB on Linux."""

import multiprocessing
import resource

import torch

import mwi

SWEEPS = [
    ("classic", 2000, {"layers": [7]}),
    ("gpt2", 500, {"heads": [(11, 0)]}),
    ("gpt2", 500, {"method": "attribution"}),
]


def peak(name, n_pairs, options):
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    if name == "gpt2":
        model = mwi.wrap(AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))
    else:
        model = mwi.load(name)
    clean, corrupt = torch.randint(1, 65, (2, n_pairs, 20))
    mwi.patch(model, clean, corrupt, mwi.logit_difference(model, 1, 8), **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, n_pairs, options in SWEEPS:
            used = pool.apply(peak, (name, n_pairs, options))
            print(f"{name}, {n_pairs} pairs of 20 tokens, {options}: {used:.0f} MB", flush=True)
