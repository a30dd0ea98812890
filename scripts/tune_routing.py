"""Each router's accuracy on the tuning messages, by threshold: python scripts/tune_routing.py"""

import numpy as np

from mwi.dialogue.cards import CARDS
from mwi.dialogue.routing import ROUTERS, router
from mwi.studies.agents.talk import messages

tuning = messages("tune")
for kind in ROUTERS:
    route = router(kind)
    route.embed.threshold = 0.0
    routes = [route(message, CARDS) for message in tuning["message"]]
    for threshold in np.arange(0.1, 0.5, 0.025):
        chosen = [(r.task or "") if r.score >= threshold else "" for r in routes]
        right = (tuning["task"] == chosen).groupby(tuning["task"] == "").mean()
        print(f"{kind} at {threshold:.3f}: {right[False]:.3f} routed, {right[True]:.3f} refused")
