"""The true board, the probed one, the predicted moves and a head's attention, as boards."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from mwi import inputs
from mwi.explorer.positions import Position
from mwi.explorer.tokens import Run, Tokens
from mwi.explorer.view import (
    DIRECTION,
    MODEL,
    PROBE,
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
_NO_EDITS: dict[str, Any] = {"edits": {}, "earlier": []}


class Boards(Tokens):
    UNIT, FIRST_MOVE = "move", 0
    world: BoardWorld
    _replayed: list[int] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if (given := self._given_probe) is not None:
            given._check(self.model)
            if (given.names, given.features) != (CLASSES, self.world.squares):
                raise ValueError(f"{given} does not read the board of {self.world.name}")
        self.settings["layer"] = 2 * len(self._board_probe()[0].weight) // 3

    def set(self, name: str, value: Any) -> None:
        if name == "edits":
            if not isinstance(value, Mapping) or (value and not self.prefix):
                raise ValueError(
                    "edits map squares to empty, mine or yours, from the first move on"
                )
            squares, probe = self.world.squares, self._board_probe()[0]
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
        elif panel in ("tokens", "nodes", "edges", "buttons"):
            super().click(panel, index)
        else:
            self._play(index)

    def panels(self) -> list[Panel]:
        boards, run, now = self._boards()
        panels = [{"kind": "board", **board} for board in boards]
        if run is None:
            return [
                *panels,
                text("Click a ringed square. The model predicts from the first move on."),
            ]
        legal = np.array(boards[2]["legal"])
        said = f"{run.probs[now.tokens[legal]].sum():.1%} of the prediction is on legal moves"
        if self.settings["edits"]:
            said += " of the edited board"
        panels += [buttons(self._buttons()), text(f"{said}.{self._dispute(run)}"), self._strip(run)]
        panels += self._circuit_panels(run, charted=False)
        return [*panels, self._belief(run)] if self._mixed else panels

    def plot(self) -> Figure:
        from mwi.viz.boards import Board, still

        size, edited = len(self.world.squares), [*self.settings["edits"]][-1:]
        marked = next(map(self.world.squares.index, edited), None)
        drawn = [
            Board(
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
        return still(drawn, columns=4, marked="edited")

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
        layers = {"layer": Control("probe's layer", 0, len(self._board_probe()[0].weight) - 1)}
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

    def _board_probe(self) -> tuple[Probe, str]:
        if self._given_probe is not None:
            return self._given_probe, "probe  # the one that you gave to explore"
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
        self.settings |= {"move": len(played), "variant": allowing[0].rules.name, **_NO_EDITS}

    def _edit(self, square: int) -> None:
        """Each click moves on to the next state, and back at the true one the edit is gone."""
        now, name, edits = self._now(), self.world.squares[square], dict(self.settings["edits"])
        true, seen = now.board[square], self._board_probe()[0]._seen[square]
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
        worlds = [self.world.variant_worlds()[rules.name] for rules in self._variants[::-1]]
        names = [world.name for world in worlds]
        n_ctx = inputs.size(self.model, "n_ctx") or self.world.n_ctx
        late = slice(2 * n_ctx // 3, None)
        games = (world.sample(_DIRECTION_GAMES, FIT_SEED) for world in worlds)
        sampled = f"mwi.world(name).sample({_DIRECTION_GAMES}, seed={FIT_SEED}) for name in {names}"
        code = [
            f"each_variant = [{sampled}]",
            f"{DIRECTION} = mwi.mean_difference({MODEL}, *each_variant, site='z', pos={late})",
        ]
        return mean_difference(self.model, *games, site="z", pos=late), code

    def _edits(self) -> Iterator[Edit]:
        yield from super()._edits()
        for square, to in self.settings["edits"].items():
            options = {"feature": square, "to": to}
            block = intervene(self.model, self._board_probe()[0], **options)
            yield Edit(block, call("mwi.intervene", MODEL, PROBE, **options))

    def _setup_code(self) -> list[str]:
        steered = self.settings["steer"] and self._given_direction is None
        return [f"{PROBE} = {self._board_probe()[1]}", *(self._difference[1] if steered else [])]

    def _reading_code(self) -> list[str]:
        layer = self.settings["layer"]
        read = f"{PROBE}.predict({MODEL}, tokens)[{layer}, 0, -1]"
        return [f"board = {read}  # 0 empty, 1 mine, 2 yours"]

    def _names(self, tokens: list[int]) -> list[str]:
        moves = dict(zip(self._now().tokens.tolist(), self._now().rules.move_index, strict=True))
        return [moves[token] for token in tokens]

    def _boards(self) -> tuple[list[dict[str, Any]], Run | None, Position]:
        now, probe, edits = self._now(), self._board_probe()[0], self.settings["edits"]
        turn = "white" if now.black_moved else "black"
        true = {
            "name": "true",
            "title": f"true board, {turn} to move",
            "discs": now.discs(now.board),
        }
        true["hint"] = "click to play a move"
        if not self.prefix:
            return [true | {"legal": now.legal.tolist()}], None, now

        run = self._run(probe, self._probe("posterior")[0]) if self._mixed else self._run(probe)
        layer, moves = self.settings["layer"], np.equal.outer(now.tokens, self.prefix)
        read = probe.decode(run.acts[probe.site][layer, 0, -1], layer=layer).numpy()
        meant, edited = now.board.copy(), [*map(self.world.squares.index, edits)]
        meant[edited] = [CLASSES.index(to) for to in edits.values()]
        legal = now.legal_on(meant)
        elsewhere = np.any([p.legal for p in self._positions().values()], 0) & ~legal & (not edits)
        boards = [
            true | {"last": int(moves[:, -1].argmax())},
            {
                "name": "probed",
                "title": f"probe at layer {layer}",
                "hint": "click to edit the model's board",
                "discs": now.discs(read),
                "wrong": (read != meant).tolist(),
                "edited": edited,
            },
            {
                "name": "predicted",
                "title": "predicted and legal moves",
                "hint": "click to play a move",
                "discs": now.discs(meant),
                "probs": rounded(run.probs[now.tokens] * (now.tokens != PAD)),
                "legal": legal.tolist(),
                "elsewhere": elsewhere.tolist(),
            },
        ]
        if written := self._written(run):
            raised = np.maximum(written[1][now.tokens], 0) * (now.tokens != PAD)
            shown = {"name": "written", "title": written[0], "shade": rounded(raised)}
            boards.append(true | shown | {"hint": "shaded where it raises a move"})
        elif run.attention is not None:
            attended = {
                "name": "attention",
                "title": self._attention_title(),
                "shade": rounded(moves @ run.attention),
            }
            boards.append(true | attended | {"hint": "on the squares of earlier moves"})
        return boards, run, now

    def _dispute(self, run: Run) -> str:
        allowed = {name: set(p.tokens[p.legal].tolist()) for name, p in self._positions().items()}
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
        with warnings.catch_warnings(action="ignore"):  # that the user has changed the weights
            return int(np.argmax(self._probe("posterior")[0].score(self.model, games).r2))

    def _belief(self, run: Run) -> Panel:
        probe, name = self._probe("posterior")[0], self._variants[-1].name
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
