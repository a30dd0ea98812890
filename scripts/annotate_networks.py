"""Keep the gene networks' names and reactions: python scripts/annotate_networks.py FOLDER

The folder holds each network's curated BioModels entry (CC0) as NAME.xml.
"""

import sys
from pathlib import Path

import mwi
from mwi.reservoirs import networks

found = {}
for name in networks.GENE_NETWORKS:
    system = mwi.reservoir(Path(sys.argv[1], f"{name}.xml"))
    equations = networks.SYSTEMS[name]["equations"].splitlines()
    assert system.species == [line.partition("'")[0] for line in equations if "' = " in line]
    found[name] = system.annotations()
networks.ANNOTATIONS.write_json(networks.ANNOTATIONS_FILE, {"networks": found})
