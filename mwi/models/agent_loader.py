"""Loading an agent. TransformerLens, which takes seconds to import, waits until then."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from mwi.models import agent_file

if TYPE_CHECKING:
    from mwi.models.agent import Agent


def load_agent(
    agent: str | os.PathLike[str],
    task: str | None = None,
    *,
    function: Callable[..., Tensor] | None = None,
) -> Agent:
    """A shipped agent by its reservoir and task, or a trained one by its folder or file.

    An agent on a Python `function` needs it again, as code is never stored.
    """
    path = agent_file.locate(agent, task)

    from mwi.models.agent import Agent

    return agent_file.read(path, Agent, function)
