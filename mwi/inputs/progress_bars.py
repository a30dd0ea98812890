"""Progress bars, which show only for work that takes a while."""

from __future__ import annotations

from collections.abc import Iterator

from mwi.viz.progress import Bar


def progress(task: str, total: int, unit: str) -> Bar:
    return Bar(total=total, desc=task, unit=unit, delay=2, mininterval=1, leave=False)


def row_batches(n_games: int, step: int, task: str) -> Iterator[slice]:
    with progress(task, n_games, "game") as bar:
        for start in range(0, n_games, step):
            yield slice(start, stop := min(start + step, n_games))
            bar.update(stop - start)
