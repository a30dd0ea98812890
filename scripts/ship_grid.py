"""Keep the default grid's records in data/agents: python scripts/ship_grid.py FOLDER [ADDRESS]"""

import sys

from mwi.studies.agents import records, runs

folder, address, *_ = *sys.argv[1:], None
records.write(runs.SHIPPED, runs.grid(keep=folder, address=address))
