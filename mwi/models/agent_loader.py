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
    """Load a trained agent: a policy that acts through a reservoir, with hook points inside.

    Args:
        agent: The name of shipped agents (`mwi list` prints them), or the folder or file that
            `train_agent` wrote. A name keeps its weights, and newer ones end in `-v2` and so on.
        task: The task's gymnasium id, if that name has agents for several.
        function: If the reservoir is a Python function, that function. Code is never stored.

    Returns:
        An `Agent`, in evaluation mode. Its `card` says how it was made.

    Examples:
        >>> agent = mwi.load_agent("weimann2004", "CartPole-v1")
        >>> agent.play(2, steps=50).returns.tolist()
        [50.0, 50.0]

    Guide: [agents](agents.md).
    """
    path = agent_file.locate(agent, task)

    from mwi.models.agent import Agent

    return agent_file.read(path, Agent, function)
