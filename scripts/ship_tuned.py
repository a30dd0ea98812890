"""Keep the tuned grid's records in data/agents: python scripts/ship_tuned.py FOLDER [ADDRESS]"""

import sys
from pathlib import Path

from mwi.reservoirs import networks
from mwi.studies.agents import records, tuned

folder, address, *_ = *sys.argv[1:], None
found = tuned.grid("Pendulum-v1", networks.WITH_CONTROLS, 400_000, Path(folder).absolute(), address)
records.write(tuned.SHIPPED, found)
