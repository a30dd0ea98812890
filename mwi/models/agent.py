"""A trained policy with hook points."""

from __future__ import annotations

from types import SimpleNamespace

from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from mwi.reservoirs.dynamics import Reservoir
from mwi.reservoirs.policy import SITES, Policy
from mwi.reservoirs.tasks.envs import Spaces
from mwi.reservoirs.tasks.play import MAX_STEPS
from mwi.reservoirs.tasks.rollouts import Playing, Rollouts


class Agent(Policy, HookedRootModule):
    """A trained policy with hook points. `load_agent` returns it.

    Its sites are `encoded`, `state` and `rates`, each with a unit for every species, and `output`.
    """

    def __init__(self, reservoir: Reservoir, spaces: Spaces) -> None:
        super().__init__(reservoir, spaces)
        self.cfg = SimpleNamespace(d_observation=spaces.n_observations)
        self.hook_units = dict.fromkeys(SITES, tuple(reservoir.species))
        pairs = zip(reservoir.species, reservoir.species_names, strict=True)
        self.unit_names = {key: name for key, name in pairs if key != name}
        self.hook_units["output"] = spaces.output_names
        HookedRootModule.setup(self)
        self.reservoir.name = reservoir.name  # setup() names every module after its place

    def play(
        self, episodes: int = 10, *, seed: int = 0, steps: int = MAX_STEPS, sample: bool = False
    ) -> Rollouts:
        """Play episodes that no training has seen, with any edits in force, and return them.

        The result is `Episodes` that also have `observations`, `outputs`, `rewards` and `returns`.

        Args:
            episodes: How many to play, up to 1,000.
            seed: Of their starting states.
            steps: The most steps that an episode may take.
            sample: Draw each action from the policy, and not take the likeliest. `outputs` then
                include the noise of the draw.
        """
        player = self._sampling(self._outputs, abs(seed)) if sample else self._outputs
        return Playing(self.card["task"], self.spaces, player, steps).sample(episodes, seed)

    def __repr__(self) -> str:
        return f"<agent {self.reservoir.name} on {self.card.get('task')}>"

    def _site(self) -> nn.Module:
        return HookPoint()
