"""Give each shipped agent's card its `sampled_returns`, if it lacks them. The weights stay.

python scripts/sampled_returns.py    # with the extras of all the tasks installed
"""

import numpy as np

from mwi.models import agent_file
from mwi.models.catalogue import AGENTS
from mwi.reservoirs.policy import Policy
from mwi.train.ppo.algorithm import fast_player
from mwi.train.ppo.run import returns

for path in sorted(AGENTS.glob("*/*.safetensors")):
    if "sampled_returns" not in (policy := agent_file.read(path, Policy)).card:
        sampled = returns(policy._sampling(fast_player(policy), 0), policy.card["task"])
        agent_file.write(path, policy, policy.card | {"sampled_returns": sampled})
        print(policy.card["task"], path.stem, f"{np.mean(sampled):,.0f}", flush=True)
