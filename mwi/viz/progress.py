"""A progress bar that is text everywhere. A widget would be an error in a reopened notebook."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    """tqdm's own bar in a terminal. In a notebook it is one output, which is updated in place."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._in_notebook, self._output = _in_notebook(), None
        if self._in_notebook:  # a notebook cannot move a cursor, which nested bars would need
            options |= {"file": io.StringIO(), "ascii": False, "ncols": 88}
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if not self._in_notebook:
            return super().display(msg, pos)
        from IPython.display import display

        line = {"text/plain": str(self) if msg is None else msg}
        if self._output is None:
            self._output = display(line, raw=True, display_id=True, metadata={"progress": True})
        else:
            self._output.update(line, raw=True, metadata={"progress": True})
        return True


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def for_downloads() -> type[Bar] | None:
    """Hugging Face's `tqdm_class`. Outside a notebook it keeps its own, and its settings for it."""
    return Bar if _in_notebook() else None


@contextmanager
def drawing_for(*modules: str) -> Iterator[None]:
    """Inside the block, these modules of another library make a `Bar` where they call `tqdm`."""
    from unittest.mock import patch

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch(f"{module}.tqdm", Bar, create=True))
        yield
