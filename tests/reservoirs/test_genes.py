"""Names, reactions, and equations that must be refused or read however long they are."""

import numpy as np
import pytest
import torch

import mwi
from mwi.cli import main
from mwi.reservoirs import networks

MATH = '<math xmlns="http://www.w3.org/1998/Math/MathML">{}</math>'


def reservoir(folder, laws, *, functions="", name="Protéine", encoding="utf-8"):
    reactions = "".join(
        f'<reaction id="r{i}" name="loss_{i}"><listOfReactants><speciesReference species="s"/>'
        f"</listOfReactants><kineticLaw>{MATH.format(law)}</kineticLaw></reaction>"
        for i, law in enumerate(laws)
    )
    (folder / "m.xml").write_text(
        '<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4">'
        f'<model id="m">{functions}<listOfCompartments><compartment id="c" size="1"/>'
        f'</listOfCompartments><listOfSpecies><species id="s" name="{name}" compartment="c" '
        f'initialConcentration="1"/></listOfSpecies><listOfReactions>{reactions}</listOfReactions>'
        "</model></sbml>",
        encoding,
    )
    return mwi.reservoir(folder / "m.xml", mean=[1], deviation=[0.5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_keeps_its_names_and_an_agent_keeps_them_too(tmp_path, encoding):
    system = reservoir(tmp_path, ["<ci>s</ci>", "<ci>s</ci>", "<cn>5</cn>"], encoding=encoding)
    assert (system.species_names, system.reactions["r1"]) == (["Protéine"], "loss 1")
    if encoding == "utf-8":
        mwi.train_agent(system, "CartPole-v1", tmp_path / "run", steps=1)
        agent, seen = mwi.load_agent(tmp_path / "run"), np.zeros(4)
        with mwi.knock_out(agent, "loss 1"), mwi.knock_out(agent, "protéine", to=2):
            assert mwi.activations(agent, seen, site="rates").item() == -7
        assert agent.reservoir(torch.tensor([2.0])).item() == -9


@pytest.mark.parametrize("name", networks.GENE_NETWORKS)
def test_a_built_in_networks_reactions_add_up_to_its_rates(name):
    system = mwi.reservoir(name)
    x = system.initial * 1.1 + 0.1
    with system.without(system.reactions):
        left = system(x)
    total = left.clone()
    for reaction in system.reactions:
        with system.without(system.reactions.keys() - {reaction}):
            total += system(x) - left
    torch.testing.assert_close(total, system(x), rtol=1e-7, atol=1e-9)
    assert (left != system(x)).any() == bool(system.reactions) == (name != "tyson1991")


def test_genes_are_knocked_out_and_shown_by_name():
    agent, seen = mwi.load_agent("weimann2004", "CartPole-v1"), np.full((2, 4), 0.1)
    for name in ("y4", "Bmal1 mRNA", "bmal1_mrna", "Bmal1"):
        with mwi.knock_out(agent, name):
            assert mwi.activations(agent, seen, site="state")[..., 3].eq(0).all()
    with (
        pytest.raises(ValueError, match=r"any of y5 \(BMAL1 cytoplasm\)"),
        mwi.knock_out(agent, "BMAL1"),
    ):
        pass
    with mwi.knock_out(agent, "Bmal1_transcription"):
        state, rates = (mwi.activations(agent, seen, site=s)[..., 3] for s in ("state", "rates"))
    torch.testing.assert_close(rates, -0.75 * state)
    effects = mwi.patch(agent, seen, -seen, lambda logits: logits[:, 1], over="rates")
    assert effects.df["name"][3] == "Bmal1 mRNA"


@pytest.mark.parametrize(
    "laws",
    [["<apply><plus/>" + "<ci>s</ci>" * 500 + "</apply>"], ["<ci>s</ci>"] * 500],
    ids=["terms", "reactions"],
)
def test_a_long_sum_is_not_too_deep(tmp_path, laws):
    assert reservoir(tmp_path, laws)(torch.tensor([2.0])).item() == -1000


def test_rates_that_start_as_nan_are_refused_by_their_cause(tmp_path):
    body = MATH.format("<lambda><bvar><ci>a</ci></bvar><notanumber/></lambda>")
    functions = f'<functionDefinition id="rateOf">{body}</functionDefinition>'
    functions = f"<listOfFunctionDefinitions>{functions}</listOfFunctionDefinitions>"
    with pytest.raises(ValueError, match=r"function without a formula \(rateOf\)"):
        reservoir(tmp_path, ["<apply><ci>rateOf</ci><ci>s</ci></apply>"], functions=functions)
    assert reservoir(tmp_path, ["<ci>s</ci>"], functions=functions).species == ["s"]
    with pytest.raises(ValueError, match="rate of x0 is NaN or infinite"):
        mwi.reservoir(lambda x: 1 / x, initial=[0.0])


@pytest.mark.slow
def test_the_command_has_the_options_that_its_error_names(tmp_path, capsys):
    reservoir(tmp_path, ["<apply><minus/><ci>s</ci></apply>"])
    command = [
        "train",
        f"--reservoir={tmp_path}/m.xml",
        "--task=CartPole-v1",
        "--steps=1",
        f"--out={tmp_path}/run",
    ]
    with pytest.raises(SystemExit):
        main(command)
    assert "pass --mean and --deviation" in capsys.readouterr().err
    assert main([*command, "--mean=1", "--deviation=0.5", "--set", "gamma=0.9"]) == 0
    assert mwi.load_agent(tmp_path / "run").card["settings"]["gamma"] == 0.9
