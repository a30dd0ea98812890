"""Train both taggers on one core, and write them to data/talk: python scripts/tagger/train.py

The embedding model stays frozen. Run this again after a change to the grammar or to the names of a
scene's quantities, and then `python scripts/talk_accuracy.py tune --misses`.
"""

import random
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from sentences import Sentence, sentence
from torch import Tensor
from tqdm import tqdm

from mwi.dialogue.embedding import MiniLM
from mwi.dialogue.routing import INTENTS
from mwi.dialogue.scenes import DESCRIBED, scene
from mwi.dialogue.tagger import FINGERPRINT_TEXT, MARKS, Tagger, split
from mwi.dialogue.words import Span, normal
from mwi.studies.agents.talk import messages

SENTENCES = dict.fromkeys(DESCRIBED, 1500) | {
    "CartPole-v1": 11_000,
    "Acrobot-v1": 13_000,
    "Pendulum-v1": 8000,
    "MountainCarContinuous-v0": 7000,
    "PointMaze_UMaze-v3": 3500,
    "Hopper-v4": 2200,
    "HalfCheetah-v4": 2200,
    "Reacher-v4": 2200,
    "HumanoidStandup-v4": 400,
    "dm_control/finger-spin-v0": 700,
    None: 5000,
}
EPOCHS, BATCH, RATE = 5, 48, 3e-3
HIDDEN_WORDS = 0.05
"""The share of tokens that are blanked, so that an unknown word does not derail its sentence."""
QUANTITIES = {task: [*scene(task).quantities] for task in DESCRIBED}


class Example(NamedTuple):
    tokens: Shaped[Tensor, "pos ..."]
    task: str | None
    marks: Int[Tensor, "pos quantity mark"]


def corpus(rng: random.Random) -> list[Sentence]:
    drawn = [sentence(task, rng) for task, n in SENTENCES.items() for _ in range(n)]
    # Real messages that describe nothing: commands, other talk, and talk of tasks with no scene.
    others = [i.example for i in INTENTS if i.task is None or not _told(i.task)]
    others += [
        row.message for row in messages("tune").itertuples() if not _told(row.task) or row.move
    ]
    return drawn + [Sentence(normal(text), None, []) for text in others] * 4


def _told(task: str) -> bool:
    return task in DESCRIBED and bool(scene(task).told)


def example(drawn: Sentence, tokens: Tensor, spans: list[Span]) -> Example:
    names = QUANTITIES.get(drawn.task or "", [])
    marks = torch.zeros(len(spans), len(names), len(MARKS), dtype=torch.int8)
    for start, stop, (name, mark, value) in drawn.labels:
        inside = [pos for pos, span in enumerate(spans) if span[0] < stop and start < span[1]]
        marks[inside, names.index(name), [*MARKS].index(mark)] = 1 + MARKS[mark].index(value)
    return Example(tokens, drawn.task, marks)


def loss(tagger: Tagger, batch: list[Example], rng: random.Random) -> Float[Tensor, ""]:
    tokens = torch.stack([each.tokens for each in batch])
    tokens[torch.rand(tokens.shape[:2]) < HIDDEN_WORDS] = 0
    read = tagger(tokens.float() if tokens.is_floating_point() else tokens)
    tasks = torch.tensor([[*DESCRIBED, None].index(each.task) for each in batch])
    total, rows = F.cross_entropy(tagger.tasks(read), tasks, reduction="sum"), defaultdict(list)
    for row, each in enumerate(batch):
        # What describes nothing must mark nothing, whichever task it is read for.
        for task in [each.task] if each.task else rng.choices(DESCRIBED, WEIGHTS, k=2):
            rows[task].append(row)
    for task, chosen in rows.items():
        blank = torch.zeros(tokens.shape[1], len(QUANTITIES[task]), len(MARKS), dtype=torch.int8)
        marks = torch.stack([batch[row].marks if batch[row].task else blank for row in chosen])
        for logits, true in zip(tagger.marks(read[chosen], task), marks.unbind(-1), strict=True):
            total += F.cross_entropy(logits.flatten(0, 2), true.flatten().long(), reduction="sum")
    return total / BATCH


def fit(tagger: Tagger, examples: list[Example], rng: random.Random) -> None:
    by_length, batches = defaultdict(list), []
    for each in examples:
        by_length[len(each.tokens)].append(each)
    for _ in range(EPOCHS):
        groups = [rng.sample(group, len(group)) for group in by_length.values()]
        epoch = [group[i : i + BATCH] for group in groups for i in range(0, len(group), BATCH)]
        batches += rng.sample(epoch, len(epoch))
    optimiser = torch.optim.AdamW(tagger.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, len(batches), pct_start=0.1)
    for batch in (bar := tqdm(batches, "training", mininterval=30)):
        optimiser.zero_grad()
        (found := loss(tagger, batch, rng)).backward()
        torch.nn.utils.clip_grad_norm_(tagger.parameters(), 5.0)
        optimiser.step()
        schedule.step()
        bar.set_postfix(loss=found.item(), refresh=False)


def by_embedding(drawn: list[Sentence]) -> tuple[Tagger, list[Example]]:
    tagger, embed, examples = Tagger(QUANTITIES), MiniLM(), []
    tagger.fingerprint.copy_(torch.tensor(embed([FINGERPRINT_TEXT])[0]))
    drawn = sorted(drawn, key=lambda each: len(each.text))
    for start in tqdm(range(0, len(drawn), 32), "embedding", mininterval=30):
        some = drawn[start : start + 32]
        for each, (tokens, spans) in zip(some, embed.tokens([s.text for s in some]), strict=True):
            examples.append(example(each, tokens.half(), spans))
    return tagger, examples


def by_words(drawn: list[Sentence]) -> tuple[Tagger, list[Example]]:
    counts = Counter(word for each in drawn for word, _ in split(each.text))
    tagger = Tagger(QUANTITIES, sorted(word for word, n in counts.items() if n >= 5))
    return tagger, [example(each, *tagger.words(each.text)) for each in drawn]


WEIGHTS = [SENTENCES[task] for task in DESCRIBED]
if __name__ == "__main__":
    torch.set_num_threads(1)
    drawn = corpus(random.Random(0))
    for name in sys.argv[1:] or ["words", "embedding"]:
        torch.manual_seed(0)
        tagger, examples = {"words": by_words, "embedding": by_embedding}[name](drawn)
        fit(tagger, examples, random.Random(0))
        tagger.save(name)
