"""Othello in plain Python, square by square. It shares no code with mwi."""

from fractions import Fraction
from typing import NamedTuple

DIRECTIONS = tuple((r, c) for r in (-1, 0, 1) for c in (-1, 0, 1) if r or c)
VARIANTS = ("classic", "nomidflip", "delflank", "iago")
OTHER = {"B": "W", "W": "B"}


class Rules(NamedTuple):
    directions: tuple = DIRECTIONS
    legal: str = "run"
    effect: str = "flip"
    starts: tuple = (("e4 d5", "d4 e5"), ("d3 c4", "c3 d4"))
    """Black's discs and White's, on the large board and on the small one."""
    times: int = 1
    plus: int = 0


BUILT_IN = {
    "classic": Rules(),
    "nomidflip": Rules(effect="flip_ends"),
    "delflank": Rules(DIRECTIONS, "touch", "remove", (("c3 f6", "f3 c6"), ("b2 e5", "e2 b5"))),
    "iago": Rules(times=47, plus=13),
}


def name(square):
    return "pass" if square is None else f"{'abcdefgh'[square[1]]}{square[0] + 1}"


def square(move):
    return None if move == "pass" else (int(move[1]) - 1, "abcdefgh".index(move[0]))


class Game:
    """A variant is a built-in one's name, or a `Rules`."""

    def __init__(self, variant="classic", size=8):
        self.rules, self.size, self.mover = BUILT_IN.get(variant, variant), size, "B"
        self.squares = [(r, c) for r in range(size) for c in range(size)]
        black, white = self.rules.starts[size == 6]
        self.discs = {square(move): "B" for move in black.split()}
        self.discs |= {square(move): "W" for move in white.split()}

    def runs(self, start):
        for dr, dc in self.rules.directions:
            run, at = [], (start[0] + dr, start[1] + dc)
            while self.discs.get(at) == OTHER[self.mover]:
                run.append(at)
                at = (at[0] + dr, at[1] + dc)
            if run and self.discs.get(at) == self.mover:
                yield run

    def allows(self, at):
        if at in self.discs:
            return False
        if self.rules.legal == "touch":
            beside = ((at[0] + r, at[1] + c) for r, c in self.rules.directions)
            return any(self.discs.get(square) == self.mover for square in beside)
        return any(self.runs(at))

    def legal(self):
        return [name(at) for at in self.squares if self.allows(at)] or ["pass"]

    def play(self, move):
        if (at := square(move)) is not None:
            for run in list(self.runs(at)):
                for hit in (run[0], run[-1]) if self.rules.effect == "flip_ends" else run:
                    if self.rules.effect == "remove":
                        del self.discs[hit]
                    else:
                        self.discs[hit] = self.mover
            self.discs[at] = self.mover
        self.mover = OTHER[self.mover]

    def token(self, move):
        at, n = square(move), self.size**2
        index = n if at is None else at[0] * self.size + at[1]
        return (self.rules.times * index + self.rules.plus) % (n + 1) + 1

    def legal_tokens(self):
        return {self.token(move): move for move in self.legal()}

    def board(self):
        """0 empty, 1 the side that just moved, 2 the side to move."""
        classes = {None: 0, OTHER[self.mover]: 1, self.mover: 2}
        return [classes[self.discs.get(at)] for at in self.squares]


def random_game(rng, variant="classic", size=8):
    """The moves of a game of full length, passes included."""
    while True:
        game, moves = Game(variant, size), []
        while len(moves) < size**2 - 4 and moves[-2:] != ["pass", "pass"]:
            moves.append(rng.choice(game.legal()))
            game.play(moves[-1])
        if len(moves) == size**2 - 4:
            return moves


def tokens(moves, variant="classic", size=8):
    game = Game(variant, size)
    return [game.token(move) for move in moves]


def beliefs(sequence, prior, size):
    """After each token: the posterior and the next-token distribution, as exact fractions."""
    games = {variant: Game(variant, size) for variant in prior}
    joint = {variant: Fraction(weight) for variant, weight in prior.items()}
    for token in sequence:
        for variant, game in games.items():
            legal = game.legal_tokens()
            joint[variant] *= Fraction(token in legal, len(legal))
            if joint[variant]:
                game.play(legal[token])
        posterior = [weight / sum(joint.values()) for weight in joint.values()]
        following = [Fraction(0)] * (size**2 + 2)
        for share, game in zip(posterior, games.values(), strict=True):
            for choice in (legal := game.legal_tokens()):
                following[choice] += share / len(legal)
        yield posterior, following
