"""The true board, the probed one, the predicted moves and a head's attention, as boards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

from mwi import inputs
from mwi.explorer import objects
from mwi.explorer.explained import Explained
from mwi.explorer.positions import Board, Position
from mwi.explorer.tokens import Run
from mwi.explorer.view import (
    DIRECTION,
    MODEL,
    PROBE,
    WORLD,
    Control,
    Edit,
    Panel,
    buttons,
    call,
    chart,
    rounded,
    text,
)
from mwi.hooks.probes.probe import Probe
from mwi.hooks.steering.directions import mean_difference
from mwi.hooks.steering.interventions import intervene
from mwi.viz import theme
from mwi.worlds.base import FIT_SEED, TUNE_SEED, Episodes
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.variants import CLASSES, PAD, Variant

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_DIRECTION_GAMES, _LAYER_GAMES = 100, 60
_FIGURE_WIDTH = 480  # what a notebook has left in a window of 640 pixels
_NO_EDITS: dict[str, Any] = {"edits": {}, "earlier": []}


class Boards(Explained):
    UNIT, FIRST_MOVE = "move", 0
    world: BoardWorld
    _replayed: list[int] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        given = self._given_probe
        if given is not None and (given.names, given.features) != (CLASSES, self.world.squares):
            raise ValueError(f"{given} does not read the board of {self.world.name}")
        self.settings["layer"] = 2 * len(self._board_probe().weight) // 3

    def set(self, name: str, value: Any) -> None:
        if name == "edits":
            if not isinstance(value, Mapping) or (value and not self.prefix):
                raise ValueError(
                    "edits map squares to empty, mine or yours, from the first move on"
                )
            squares, probe = self.world.squares, self._board_probe()
            chosen = (probe._choose(square, to) for square, to in value.items())
            self.settings["earlier"] = [*self.settings["earlier"], self.settings["edits"]]
            self.settings["edits"] = {squares[square]: CLASSES[to] for square, to in chosen}
            return
        super().set(name, value)
        if name in ("game", "move", "tokens", "variant"):  # an edit is of one position
            self.settings |= _NO_EDITS

    def click(self, panel: str, index: int) -> None:
        if panel == "probed":
            self._edit(index)
        elif panel == "predicted" and self._can_trace and not self._is_explained()[index]:
            self._explain((*self.world.squares, "pass")[index])
        elif panel in ("true", "predicted", "attention", "written"):
            self._play(index)
        else:
            super().click(panel, index)

    def panels(self) -> list[Panel]:
        boards, run = self._boards()
        panels = [{"kind": "board", **board} for board in boards]
        if run is None:
            return [
                *panels,
                text("Click a ringed square. The model predicts from the first move on."),
            ]
        panels += [buttons(self._buttons()), text(self._on_legal(run) + self._dispute(run))]
        panels += [*self._notes(run), self._strip(run)]
        panels += self._graph_panels(run, charted=False)
        return [*panels, self._belief(run)] if self._mixed else panels

    def plot(self) -> Figure:
        from mwi.viz import boards

        size, edited = len(self.world.squares), [*self.settings["edits"]][-1:]
        marked = next(map(self.world.squares.index, edited), None)
        drawn = [
            boards.Board(
                board["title"],
                np.array(board["discs"]),
                marked=marked if board["name"] == "probed" else None,
                **{
                    key: np.array(board[key][:size])
                    for key in ("probs", "legal", "wrong", "elsewhere", "shade")
                    if key in board
                },
            )
            for board in self._boards()[0]
        ]
        return boards.still(drawn, columns=2, marked="edited", width=_FIGURE_WIDTH)

    @cached_property
    def _variants(self) -> list[Variant]:
        return self.world._drawn()

    @property
    def _mixed(self) -> bool:
        return len(self._variants) > 1

    def _open(self, game: int) -> None:
        super()._open(game)
        assert isinstance(self.games, Episodes)
        rules = self.world._variant_of(self.games[game])
        self.settings |= {"variant": rules.name, **_NO_EDITS}
        if len(self.line) >= self.world.n_ctx - 1:  # at its end, a game has no move to predict
            self.settings["move"] = self.world.n_ctx // 3

    def _buttons(self) -> dict[str, bool]:
        edits = {"Undo edit": self.settings["earlier"], "Clear edits": self.settings["edits"]}
        return edits | super()._buttons()

    def _press(self, label: str) -> None:
        if label == "Clear edits":
            self.set("edits", {})
        elif label != "Undo edit":
            super()._press(label)
        elif earlier := self.settings["earlier"]:
            self.settings |= {"edits": earlier[-1], "earlier": earlier[:-1]}

    def _state(self) -> dict[str, Any]:
        return super()._state() | (
            {"edits": self.settings["edits"]} if self.settings["edits"] else {}
        )

    def _probe_controls(self) -> dict[str, Control]:
        layers = {"layer": Control("probe's layer", 0, len(self._board_probe().weight) - 1)}
        return (
            {"variant": Control("rules", options=[*self._positions()])} | layers
            if self._mixed
            else layers
        )

    def _positions(self) -> dict[str, Position]:
        """Under each variant that is still possible. The chosen one stays among them."""
        if self._replayed != self.prefix:
            found = {
                rules.name: Position.after(self.prefix, rules, self.world)
                for rules in self._variants
            }
            self._replayed, self._possible = self.prefix, {n: p for n, p in found.items() if p}
        if self.settings["variant"] not in self._possible:
            self.settings["variant"] = next(iter(self._possible))
        return self._possible

    def _now(self) -> Position:
        return self._positions()[self.settings["variant"]]

    def _board_probe(self) -> Probe:
        if self._given_probe is not None:
            return self._given_probe
        return self._probe("board", self._now().rules.name if self._mixed else None)

    def _play(self, move: int) -> None:
        now, name = self._now(), (*self.world.squares, "pass")[move]
        allowing = [
            position for position in (now, *self._positions().values()) if position.legal[move]
        ]
        if not allowing:
            raise ValueError(
                f"{name} is not a legal move; to edit a square, click the probed board"
            )
        if len(self.prefix) >= (inputs.size(self.model, "n_ctx") or self.world.n_ctx):
            raise ValueError("the model's context is full")
        played = [*self.prefix, int(allowing[0].tokens[move])]
        if played != self.line[: len(played)]:
            self.line = played
        self.set("move", len(played))
        self.settings["variant"] = allowing[0].rules.name

    def _edit(self, square: int) -> None:
        """Each click moves on to the next state, and back at the true one the edit is gone."""
        now, name, edits = self._now(), self.world.squares[square], dict(self.settings["edits"])
        true, seen = now.board[square], self._board_probe()._seen[square]
        held = CLASSES.index(edits.pop(name)) if name in edits else true
        order = [true, *(state for state in (1, 2, 0) if state != true and seen[state])]
        following = order[(order.index(held) + 1) % len(order)]
        self.set("edits", edits | ({name: CLASSES[following]} if following != true else {}))

    def _towards(self) -> str:
        if self._given_direction is None and len(self._variants) == 2:
            return f"towards {self._variants[1].name}"
        return super()._towards()

    def _directions(self) -> Tensor:
        return self._difference[0] if self._given_direction is None else self._given_direction

    @cached_property
    def _difference(self) -> tuple[Tensor, list[str]]:
        """Each head's mean output late in games of the second variant, less that in the first's."""
        names = [rules.name for rules in self._variants[::-1]]
        worlds = [self.world.variant_worlds()[name] for name in names]
        n_ctx = inputs.size(self.model, "n_ctx") or self.world.n_ctx
        late = slice(2 * n_ctx // 3, None)
        games = (world.sample(_DIRECTION_GAMES, FIT_SEED) for world in worlds)
        sampled = f"{WORLD}.variant_worlds()[name].sample({_DIRECTION_GAMES}, seed={FIT_SEED})"
        code = [
            f"each_variant = [{sampled} for name in {names}]",
            f"{DIRECTION} = mwi.mean_difference({MODEL}, *each_variant, site='z', pos={late})",
        ]
        return mean_difference(self.model, *games, site="z", pos=late), code

    def _edits(self) -> Iterator[Edit]:
        yield from super()._edits()
        for square, to in self.settings["edits"].items():
            options = {"feature": square, "to": to}
            # Whose probe it is was checked once. The view follows weights that change later.
            block = intervene(self.model, self._board_probe().crossed(), **options)
            code = call("mwi.intervene", MODEL, PROBE, **options)
            yield Edit(block, code, f"{square} set to {to}")

    def _setup_code(self) -> list[str]:
        lines = []
        if self._given_probe is None:
            lines.append(f"{PROBE} = {self._probe_code(self._board_probe())}")
        steered = any("steer" in changes for changes in self.settings["heads"].values())
        if steered and self._given_direction is None:
            vectors, recipe = self._difference
            stale = self._checksum() != self._first_checksum
            lines += [f"{DIRECTION} = {objects.reference(vectors)}"] if stale else recipe
        return lines

    def _reading_code(self) -> list[str]:
        layer = self.settings["layer"]
        read = f"{PROBE}.predict({MODEL}, tokens)[{layer}, 0, -1]"
        return [f"board = {read}  # 0 empty, 1 mine, 2 yours"]

    def _names(self, tokens: list[int]) -> list[str]:
        moves = dict(zip(self._now().tokens.tolist(), self._now().rules.move_index, strict=True))
        return [moves.get(token) or self.world.vocab[token] for token in tokens]

    def _playable(self) -> Int[np.ndarray, " token"]:
        """The squares. A pass, which is seldom legal, would pull their mean down."""
        return np.intersect1d(self._played, self._now().tokens[:-1])

    def _is_explained(self) -> Bool[np.ndarray, " move"]:
        return self._now().tokens == self.settings["explain"]

    def _number_of(self, token: int | str) -> int:
        """A square's name stands for its token under the rules that are followed."""
        moves = (*self.world.squares, "pass")
        number = int(self._now().tokens[moves.index(token)]) if token in moves else None
        if number == PAD:
            raise ValueError(f"the model has no token for {token}")
        return super()._number_of(token) if number is None else number

    def _against(self) -> list[int] | None:
        """Legal moves tie with each other, so what makes a move legal shows against the others."""
        now, legal = self._now(), [p.tokens[p.legal] for p in self._positions().values()]
        empty = np.intersect1d(now.tokens[:-1][now.board == 0], self._played)
        return np.setdiff1d(empty, np.hstack([*legal, self.settings["explain"]])).tolist() or None

    def _compared(self) -> str:
        if self._against() is None:
            return super()._compared()
        return "The lead is over the empty squares that are not legal."

    @cached_property
    def _rule_labels(self) -> list[str]:
        return ["board", "flipped", "played"]

    def _meant(self, position: Position) -> Board:
        """Its board with the edits."""
        board = position.board.copy()
        for square, to in self.settings["edits"].items():
            board[self.world.squares.index(square)] = CLASSES.index(to)
        return board

    def _legal(self) -> dict[str, Bool[np.ndarray, " move"]]:
        """Under each variant that is still possible, on its board with the edits."""
        return {name: each.legal_on(self._meant(each)) for name, each in self._positions().items()}

    def _boards(self) -> tuple[list[dict[str, Any]], Run | None]:
        now, probe, edits = self._now(), self._board_probe(), self.settings["edits"]
        turn = "white" if now.black_moved else "black"
        true = {
            "name": "true",
            "title": f"true board, {turn} to move",
            "discs": now.discs(now.board),
        }
        true["hint"] = "click to play a move"
        if not self.prefix:
            return [true | {"legal": now.legal.tolist()}], None

        run = self._run(probe, self._probe("posterior")) if self._mixed else self._run(probe)
        layer, moves = self.settings["layer"], np.equal.outer(now.tokens, self.prefix)
        read = probe.decode(run.acts[probe.site][layer, 0, -1], layer=layer).numpy()
        meant, allowed = self._meant(now), self._legal()
        legal = allowed[now.rules.name]
        predicted = {"probs": run.probs} | ({} if run.before is None else {"before": run.before})
        action = "explain a move, again to play it" if self._can_trace else "play a move"
        boards = [
            true | {"last": int(moves[:, -1].argmax())},
            {
                "name": "probed",
                "title": f"probe at layer {layer}",
                "hint": "click to edit the model's board",
                "discs": now.discs(read),
                "wrong": (read != meant).tolist(),
                "edited": [square in edits for square in self.world.squares],
            },
            {
                "name": "predicted",
                "title": "predicted and legal moves",
                "hint": f"click to {action}",
                "explained": self._is_explained().tolist(),
                "discs": now.discs(meant),
                **{k: rounded(p[now.tokens] * (now.tokens != PAD)) for k, p in predicted.items()},
                "legal": legal.tolist(),
                "elsewhere": (np.any([*allowed.values()], 0) & ~legal).tolist(),
            },
        ]
        if written := self._written(run):
            raised = np.maximum(written[1][now.tokens], 0) * (now.tokens != PAD)
            shown = {"name": "written", "title": written[0], "shade": rounded(raised)}
            boards.append(true | shown | {"hint": "shaded above the mean of the moves"})
        elif run.attention is not None:
            attended = {
                "name": "attention",
                "title": self._attention_title(),
                "shade": rounded(moves @ run.attention),
            }
            boards.append(true | attended | {"hint": "on the squares of earlier moves"})
        return boards, run

    def _allowed(self) -> dict[str, frozenset[int]]:
        positions = self._positions()
        return {n: frozenset(positions[n].tokens[x].tolist()) for n, x in self._legal().items()}

    def _on_legal(self, run: Run) -> str:
        """A move that a variant allows is not a mistake while that variant is still possible."""
        allowed, chosen = self._allowed(), self.settings["variant"]
        anywhere = frozenset().union(*allowed.values())
        said = f"{run.probs[[*anywhere]].sum():.1%} of the prediction is on legal moves"
        said += " of the edited board" if self.settings["edits"] else ""
        if anywhere == allowed[chosen]:
            return f"{said}."
        own = run.probs[[*allowed[chosen]]].sum()
        return f"{said}, in a variant that is still possible; {own:.1%} is on {chosen}'s."

    def _dispute(self, run: Run) -> str:
        allowed = self._allowed()
        counts = np.bincount([token for tokens in allowed.values() for token in tokens])
        own = {name: [t for t in tokens if counts[t] == 1] for name, tokens in allowed.items()}
        if len(own) < 2 or not all(own.values()) or self.settings["edits"]:
            return ""
        masses = {name: run.probs[tokens].sum() for name, tokens in own.items()}
        total = sum(masses.values()) or 1
        shares = ", ".join(f"{name} {mass / total:.0%}" for name, mass in masses.items())
        return f" Of that on moves which only one variant allows: {shares}."

    @cached_property
    def _identity_layer(self) -> int:
        games = self.world.sample(_LAYER_GAMES, TUNE_SEED)
        return int(np.argmax(self._probe("posterior").crossed().score(self.model, games).r2))

    def _belief(self, run: Run) -> Panel:
        probe, name = self._probe("posterior"), self._variants[-1].name
        index, layer = self.world.variants.index(name), self._identity_layer
        read = probe.decode(run.acts[probe.site])[layer, 0, :, index]
        series = {
            "Bayes": (self._game().labels("posterior")[0, :, index], theme.TRUTH),
            f"probe at layer {layer}": (read.numpy(), theme.MODEL),
        }
        moves = range(1, len(self.prefix) + 1)
        hint = "This is the layer that holds it best. On a single game, a probe's reading is noisy."
        axes: dict[str, Any] = {"x_title": "move", "y_range": [-0.04, 1.04], "hint": hint}
        return chart(f"the chance that this game is {name}", moves, series, **axes)


VIEW = Boards
