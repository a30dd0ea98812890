"""The live widget. Python holds all the state, and the page draws what it is sent."""

from __future__ import annotations

import copy
import json
import os
import secrets
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

import anywidget
import traitlets
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.explorer import drawing
from mwi.explorer.agent import Episode
from mwi.explorer.circuit import CircuitPanel
from mwi.explorer.view import View
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.circuit import Circuit
from mwi.hooks.probes.probe import Probe
from mwi.inputs import prompts
from mwi.models.loading import load
from mwi.viz import theme
from mwi.worlds.base import TEST_SEED, Episodes, World

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_GAMES, _EPISODES, _STEPS = 20, 4, 500
_COLOURS = ("MODEL", "WRONG", "WHITE", "INK", "BOARD", "GRID")
_ORDER = ["game", "tokens", "move", "variant", "label", "heads", "head_layer", "head", "node"]
"""Settings that others depend on: a scale, say, is of the head that is then chosen."""


class Explorer(anywidget.AnyWidget):
    """What `explore` returns. A notebook shows it as the last value of a cell."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8") + drawing.TABLE_CSS
    _theme = traitlets.Dict(
        {
            "colours": {name.lower(): getattr(theme, name) for name in _COLOURS},
            "layout": theme.LAYOUT,
        }
    ).tag(sync=True)
    # As text: ipywidgets walks a nested value several times over before it sends it.
    _scene = traitlets.Unicode().tag(sync=True)

    def __init__(self, view: View, settings: dict[str, Any]) -> None:
        self._view, self._serial, self._still_id = view, 0, ""
        self._change(settings)
        super().__init__(_scene=self._dump())
        self.on_msg(self._receive)

    @property
    def code(self) -> str:
        """The Python that reproduces what is shown."""
        return self._view.code()

    def set(self, **settings: Any) -> Self:
        """Change what is shown, as the controls would, and return this explorer.

        Args:
            **settings: New values, such as `move=12`. If one is refused, all stay as they were.
        """
        self._change(settings)
        self._show()
        return self

    def plot(self) -> Figure:
        """Return what is shown as a plotly figure, which needs no running kernel."""
        return self._view.plot()

    def __repr__(self) -> str:
        return "<the explorer, which is live in JupyterLab once this cell is run>"

    def _ipython_display_(self) -> None:
        """A still goes first. JupyterLab shows it only where the live view is not there."""
        from IPython.display import display

        self._still_id = self._still_id or secrets.token_hex(8)
        display(self._still(), raw=True, display_id=self._still_id)
        data, metadata = self._repr_mimebundle_()
        display(data, metadata=metadata, raw=True)

    def _change(self, settings: dict[str, Any], click: tuple[str, int] | None = None) -> None:
        view = copy.copy(self._view)
        view.settings = dict(view.settings)
        for name in sorted(settings, key=lambda name: [*_ORDER, name].index(name)):
            view.set(name, settings[name])
        if click:
            view.click(*click)
        self._panels, self._view = view.panels(), view

    def _show(self, code: str = "") -> None:
        """The stills change too, so that the notebook is saved with the view that is on screen."""
        self._scene = self._dump(code=code)
        if self._still_id:
            from IPython.display import update_display

            update_display(self._still(), raw=True, display_id=self._still_id)

    def _controls(self) -> list[dict[str, Any]]:
        return [
            {"name": name, **control._asdict(), "value": self._view.settings[name]}
            for name, control in self._view.controls().items()
        ]

    def _still(self) -> dict[str, str]:
        html = drawing.still(self._panels, self._controls())
        return {"text/html": html, "text/plain": "<a still of the explorer>"}

    def _dump(self, *, code: str = "", error: str = "") -> str:
        self._serial += 1
        scene = {"serial": self._serial, "controls": self._controls(), "panels": self._panels}
        scene |= {"html": drawing.live(self._panels), "code": code, "error": error}
        return json.dumps(scene, default=list, allow_nan=False)

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if message.get("wants") == "plotly":  # once a page, and so never into a saved notebook
            from plotly.offline import get_plotlyjs

            self.send({"plotly": get_plotlyjs()})
            return
        try:
            self._change(message.get("set", {}), message.get("click"))
            self._show(self.code if message.get("wants") == "code" else "")
        except Exception as error:  # the page waits for an answer, and is where the user looks
            why = str(error) if isinstance(error, ValueError) else repr(error)
            self._scene = self._dump(error=why)


def explore(
    model: Hookable | str | os.PathLike[str],
    games: inputs.Games | None = None,
    *,
    probe: Probe | None = None,
    direction: Tensor | ArrayLike | None = None,
    circuit: Circuit | None = None,
    corrupt: inputs.Games | None = None,
    **settings: Any,
) -> Explorer:
    """Open a live view of a model in JupyterLab, in which each click runs the model again.

    For Othello it shows the true board, the board that a probe reads, the predicted moves and a
    head's attention, and lets you play moves, edit the model's board, steer a head and explain a
    predicted move. Poker and agents have views of their own. Any other world has its labels beside
    what probes read.

    Args:
        model: A model or an agent, or anything that `load` takes.
        games: The games to step through, or a transcript such as `"f5 d6 c3"`.
            By default, twenty are drawn from the model's world.
        probe: A probe of the board or of another label, in place of the one kept with the model.
        direction: What a head is steered along: one vector, or `[layer, head, d_head]`.
        circuit: A `Circuit` to draw, whose nodes can be looked at and whose edges switched off.
        corrupt: A partner for each game, which gives what an edge carries when it is off. Without
            these it carries zero.
        **settings: Where the controls start, such as `game`, `move` and `layer`.

    Returns:
        An `Explorer`, which a notebook shows if it is a cell's last value.

    Examples:
        >>> explorer = mwi.explore("classic-6x6", move=10, layer=5)
        >>> still = explorer.set(edits={"b2": "mine"}).plot()

    Guide: [explorer](explorer.md).
    """
    source = model if isinstance(model, str | os.PathLike) else None
    loaded: Any = model if source is None else load(source)
    sites.hook_names(loaded)  # refuses a model that has none
    if inputs.size(loaded, "d_observation"):
        if any(given is not None for given in (probe, direction, circuit)):
            raise ValueError("an agent is explored without a probe, a direction or a circuit")
        played = loaded.play(_EPISODES, steps=_STEPS) if games is None else games
        return Explorer(Episode(loaded, played), settings)

    world = inputs.world_of(loaded)
    if games is None and world is None:
        raise ValueError("the model names no world to draw games from; pass games")
    if world is not None and games is None:
        games = world.sample_to_show(_GAMES, TEST_SEED)
    elif world is not None:
        games = prompts.as_episodes(loaded, games)
    shown = games.world if isinstance(games, Episodes) else World
    view = resolve_name(f"mwi.explorer.{shown.pages}:VIEW")
    if circuit is None and corrupt is not None:
        raise ValueError("corrupt= goes with circuit=")
    panel = None
    if circuit is not None:
        panel = CircuitPanel(loaded, circuit, corrupt, len(prompts.fitted(loaded, games)))
    return Explorer(view(loaded, games, source, probe, direction, panel), settings)
