"""What `mwi report` asks for and gets back. A world's `pages` names the package that answers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

from mwi.worlds.base import TEST_SEED, Episodes, World

_MOST_GAMES = 50_000


class Page(NamedTuple):
    html: str
    found: dict[str, Any]
    """For `--json`."""
    lines: list[str]
    """For a terminal."""
    file: str = "report.html"


@dataclass(frozen=True)
class Request:
    model: str
    world: World
    device: str
    sample: int
    show: int | None
    """Counted from 1."""
    probe_games: int | None
    recorded: Episodes | None
    recorded_in: str | None

    def games(self, play: str) -> tuple[Episodes, str]:
        """The games to report on, and where they come from. `play` describes sampled ones."""
        games, source = self.recorded, f"from {self.recorded_in}"
        if games is None:
            games = self.world.sample(min(self.sample, _MOST_GAMES + 1), TEST_SEED)
            source = f"of {play} play, held out from training"
        if len(games) > _MOST_GAMES:
            raise ValueError(f"a report takes at most {_MOST_GAMES:,} games")
        if self.show and self.show > len(games):
            raise ValueError(f"--show is {self.show}, and there are {len(games)} games")
        return games, source

    def answer(self) -> Page:
        return resolve_name(f"mwi.studies.{self.world.pages}.report_page:page")(self)
