"""Changes to a model that are undone whatever happens, even if an interrupt lands in a clean-up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class _Pending(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], object]] = []


_pending = _Pending()


@contextmanager
def undoing(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` after the block. Make the change inside it; `undo` must be safe to repeat."""
    undos = _pending.undos
    try:
        undos.append(undo)
        yield
    finally:
        try:
            _settle(undos, undo)
        finally:
            _settle(undos, undo)


@contextmanager
def shadowed(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a method of `owner` is `wrapper`, which is first given the real one."""
    state, own = vars(owner), getattr(owner, name)
    before, is_open = state.get(name), [True]

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(own, *args, **kwargs) if is_open else own(*args, **kwargs)

    def restore() -> None:
        is_open.clear()  # blocks may end out of order, and then this one stays under a later one
        if state.get(name) is shadow:
            del state[name]
            state.update({} if before is None else {name: before})

    shadow = wraps(own)(method)
    with undoing(restore):
        state[name] = shadow
        yield


def _settle(undos: list[Callable[[], object]], undo: Callable[[], object]) -> None:
    if undo in undos:
        undo()
        undos.remove(undo)


def tool(function: Callable[P, T]) -> Callable[P, T]:
    """Run without gradients, and outside any inference mode, in which they could not be asked for.

    An interrupt can land between a `with` statement and its clean-up. What that leaves behind is
    undone here.
    """

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        undos, gradients = _pending.undos, torch.is_grad_enabled()
        before = list(undos)
        try:
            with (
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
            ):
                torch.set_grad_enabled(False)
                result = function(*args, **kwargs)
            torch.set_grad_enabled(gradients)
            return result
        except BaseException:
            for undo in reversed([undo for undo in undos if undo not in before]):
                _settle(undos, undo)
            torch.set_grad_enabled(gradients)
            raise

    return guarded
