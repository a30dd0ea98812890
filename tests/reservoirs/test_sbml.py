import gzip

import libsbml
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mwi
from mwi.reservoirs.equations.compiled import Compiled
from tests.sbml import Reference, document, write

AMOUNT = {"HasOnlySubstanceUnits": True}
CHAIN = [({"A": 1}, {"B": 1}, "0.7 * A"), ({"B": 1}, {}, "0.2 * B^2")]


def converted():
    factors = {"A": {"InitialConcentration": 1, "ConversionFactor": "own"}, "B": 2}
    made = document(factors, CHAIN, parameters={"own": 3, "shared": 0.5})
    made.getModel().setConversionFactor("shared")
    return made


MODELS = {
    "volumes": lambda: document(
        {"A": 1.5, "B": {"InitialConcentration": 0.4, "Compartment": "nucleus"}},
        [({"A": 1}, {"B": 1}, "cell * 0.7 * A - nucleus * B")],
        sizes={"cell": 2.5, "nucleus": 0.3},
    ),
    "amounts": lambda: document(
        {
            "A": {"InitialAmount": 3},
            "B": {"InitialConcentration": 2, **AMOUNT},
            "C": {"InitialAmount": 5, **AMOUNT},
        },
        [({"A": 1}, {"B": 1}, "A * C"), ({"B": 1}, {"C": 2}, "B")],
        sizes={"cell": 4},
    ),
    "stoichiometry": lambda: document(
        {"A": 1, "B": 2, "idle": 3}, [({"A": 2, "B": 1}, {"B": 3.5}, "A^2 * B")]
    ),
    "stoichiometry math": lambda: document(
        {"A": 1, "B": 2},
        [({"A": "2 * n"}, {"B": "n + 1"}, "k * A", {"k": 0.3})],
        parameters={"n": 1.5},
        level=(2, 4),
    ),
    "conversion factors": converted,
    "boundaries and rate rules": lambda: document(
        {
            "A": {"InitialConcentration": 2, "BoundaryCondition": True},
            "B": 1,
            "C": {"InitialConcentration": 3, "BoundaryCondition": True},
        },
        [({"A": 1, "C": 1}, {"B": 1}, "A * C * p")],
        sizes={"cell": 2},
        parameters={"p": 0.5},
        rates={"p": "B - p", "C": "-0.1 * C * B"},
    ),
    "assignment rules": lambda: document(
        {"A": 1, "B": 2, "total": 99},
        [({"A": 1}, {"B": 1}, "share * A")],
        parameters={"share": 99},
        rules={"share": "B / total", "total": "A + B"},
    ),
    "initial assignments": lambda: document(
        {"A": 1, "B": 2},
        [({"A": 1}, {"B": 1}, "k * A")],
        sizes={"cell": 1},
        parameters={"k": 99, "j": 2},
        initial={"k": "j * A", "A": "3 * B", "cell": "j + 1"},
    ),
    "functions and locals": lambda: document(
        {"A": 1, "B": 2},
        [
            ({"A": 1}, {"B": 1}, "hill(B, k) * A", {"k": 3}),
            ({"B": 1}, {}, "k * B", {"k": 0.1}),
            ({}, {"A": 1}, "k"),
        ],
        parameters={"k": 7},
        functions={"square": "lambda(B, B^2)", "hill": "lambda(A, k, square(A) / (k + square(A)))"},
    ),
    "plain names": lambda: document(
        {"E": 1, "I": 2, "S": 3},
        [({"S": 1}, {"I": 1}, "gamma * E * I * S")],
        parameters={"gamma": 0.2},
    ),
    "time and piecewise": lambda: document(
        {"A": 1, "B": 2},
        [
            ({}, {"A": 1}, "piecewise(1, time < 3, 2, time < 10, sin(time))"),
            ({"A": 1}, {"B": 1}, "piecewise(sqrt(A - 1), A > 1, -A)"),
        ],
    ),
}
FORMULAS = """
    -A + 1/3 * B * A * 2; root(3, A) + sqrt(B); log(2, A) + log10(B) + ln(A); floor(3 * A) + ceil(B);
    abs(1 - A) * exp(-B) * pi * exponentiale; A^B + A^-2 + B^2.5; sin(A) + cos(B) + tan(A / 4);
    sec(A / 4) + csc(A / 4) + cot(B / 9); sinh(A) + cosh(B) + tanh(A) + sech(A) + csch(A) + coth(B);
    asin(A / 9) + acos(B / 9) + atan(A); arcsinh(1 - A) + arccosh(1 + B) + arctanh(A / 9);
    arcsec(1 + A) + arccsc(1 + B) + arccot(A) + arcsech(A / 9) + arccsch(B) + arccoth(1 + A);
    min(A, B, 1.2) + max(A, B); factorial(4) * A; rem(7 * A, B) + quotient(7 * A, B);
    piecewise(1, A > 1 && B > 2, 2, A >= 1 || B <= 1, 3); piecewise(1, xor(A > 1, B > 2), 0);
    piecewise(A, !(A < B), B); piecewise(1, A == B, 2, A != B, 3); piecewise(1, implies(A > 1, B > 2), 0)
"""  # noqa: E501


def mathematics():
    formulas = {f"x{i}": formula.strip() for i, formula in enumerate(FORMULAS.split(";"))}
    return document({"A": 1, "B": 2}, CHAIN, parameters=dict.fromkeys(formulas, 1), rates=formulas)


@pytest.mark.parametrize("make", [*MODELS.values(), mathematics], ids=[*MODELS, "mathematics"])
def test_rates_are_libroadrunners(make, tmp_path):
    path = write(make(), tmp_path / "model.xml")
    grn, rng = mwi.reservoir(path), np.random.default_rng(0)
    reference = Reference(path, grn.species)
    np.testing.assert_allclose(grn.initial, reference.initial, rtol=1e-12)
    states = reference.initial * np.exp(rng.uniform(-1, 1, (12, len(grn.species))))
    times = rng.uniform(0, 20, 12)
    expected = np.array([reference(x, t) for x, t in zip(states, times, strict=True)])
    x = torch.tensor(states, requires_grad=True)
    rates = grn(x, torch.tensor(times))
    np.testing.assert_allclose(rates.detach(), expected, rtol=1e-9, atol=1e-12)

    compiled = Compiled(grn.program)
    np.testing.assert_allclose(
        compiled.forward(states.T.copy(), 5.0).T, grn(x, 5.0).detach(), atol=1e-12
    )
    weights = rng.normal(size=states.shape)
    (slope,) = torch.autograd.grad(grn(x, 5.0), x, torch.tensor(weights))
    np.testing.assert_allclose(compiled.backward(weights.T.copy()).T, slope, rtol=1e-6, atol=1e-9)
    assert torch.autograd.gradcheck(grn, x[:2])


def test_the_state_is_free_species_then_ruled_parameters(tmp_path):
    names = {
        "boundaries and rate rules": ["B", "C", "p"],
        "assignment rules": ["A", "B"],
        "stoichiometry": ["A", "B", "idle"],
    }
    for model, species in names.items():
        assert mwi.reservoir(write(MODELS[model](), tmp_path / "m.xml")).species == species


def test_gradients_stay_finite_at_a_root_and_in_an_unused_branch(tmp_path):
    made = document({"A": 1}, [({}, {"A": 1}, "A^0.3 + piecewise(ln(A - 1), A > 1, 2 * A)")])
    x = torch.tensor([[0.0], [1.0], [0.5]], requires_grad=True)
    mwi.reservoir(write(made, tmp_path / "m.xml"))(x).sum().backward()
    assert x.grad.flatten().tolist() == pytest.approx([2, 2.3, 2 + 0.3 * 0.5**-0.7])


def with_event():
    made = document({"A": 1, "B": 2}, CHAIN)
    event = made.getModel().createEvent()
    event.setId("division")
    event.setUseValuesFromTriggerTime(True)
    trigger = event.createTrigger()
    trigger.setMath(libsbml.parseL3Formula("time > 1"))
    trigger.setInitialValue(True)
    trigger.setPersistent(True)
    return made


def algebraic():
    made = document({"A": 1, "B": 2, "C": 1}, CHAIN)
    made.getModel().createAlgebraicRule().setMath(libsbml.parseL3Formula("C - A"))
    return made


def fast():
    made = document({"A": 1, "B": 2}, CHAIN, level=(3, 1))
    made.getModel().getReaction(1).setFast(True)
    return made


def packaged():
    made = document({"A": 1, "B": 2}, CHAIN, level=(3, 1))
    made.enablePackage(libsbml.CompExtension.getXmlnsL3V1V1(), "comp", True)
    made.setPackageRequired("comp", True)
    return made


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_event, r"event \(division\); ignore_events"),
        (algebraic, "algebraic"),
        (fast, r"fast.*reaction1"),
        (packaged, r"package \(comp\)"),
        (lambda: document({"A": 1}, [({"A": 1}, {}, "delay(A, 2)")]), r"delay.*reaction0"),
        (
            lambda: document({"A": 1, "B": 2}, CHAIN, rates={"cell": "1"}),
            r"changes its size \(cell",
        ),
        (lambda: document({"A": 1}, [({"A": 1}, {}, "missing * A")]), "missing"),
        (
            lambda: document(
                {"A": 1}, [({"A": 1}, {}, "f(A)")], functions={"f": "lambda(x, f(x))"}
            ),
            "itself|recurs",
        ),
        (
            lambda: document({"A": {"InitialConcentration": 1, "Constant": True}}),
            "nothing.*changes",
        ),
    ],
)
def test_what_is_unsupported_is_refused_by_name(make, message, tmp_path):
    with pytest.raises(ValueError, match=f"model.xml: .*({message})"):
        mwi.reservoir(write(make(), tmp_path / "model.xml"))


def test_events_can_be_left_out(tmp_path):
    grn = mwi.reservoir(write(with_event(), tmp_path / "m.xml"), ignore_events=True)
    assert grn(grn.initial).tolist() == pytest.approx([-0.7, -0.1])


TEXT = libsbml.writeSBMLToString(
    document({"A": {"InitialConcentration": 1, "Name": "\xe9"}, "B": 2}, CHAIN)
)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        f"\n\n{TEXT}\n\n".encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["windows", "utf-16", "latin-1", "blank lines", "gzip"],
)
def test_a_file_reads_however_it_was_saved(data, tmp_path):
    (tmp_path / "m.xml").write_bytes(data)
    grn = mwi.reservoir(tmp_path / "m.xml")
    assert grn(grn.initial).tolist() == pytest.approx([-0.7, -0.1])


@given(st.integers(0, len(TEXT)), st.integers(1, 40), st.sampled_from(["", "<", "0", "<ci>x</ci>"]))
def test_a_damaged_file_reads_or_is_refused_with_its_name(tmp_path_factory, start, length, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.xml"
    path.write_text(TEXT[:start] + junk + TEXT[start + length :], encoding="utf-8")
    try:
        grn = mwi.reservoir(path)
        outcome = grn(grn.initial).shape == grn.initial.shape
    except ValueError as error:
        outcome = "damaged.xml" in str(error)
    assert outcome


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not well-formed"),
        ("<html><body>Not found</body></html>", "no SBML model|line"),
        ('<!DOCTYPE s [<!ENTITY a "b">]><sbml>&a;</sbml>', "XML entity"),
        ("<a>" * 400 + "</a>" * 400, "nests over 300"),
        ("PK\x03\x04", "zip"),
    ],
)
def test_what_is_no_model_is_refused(text, message, tmp_path):
    (tmp_path / "m.xml").write_text(text)
    with pytest.raises(ValueError, match=message):
        mwi.reservoir(tmp_path / "m.xml")


@pytest.mark.parametrize(("unit", "pace"), [(1, 1), (1e-9, 1e4), (1e6, 1e-4)])
def test_calibration_finds_a_stiff_steady_state_in_any_units(unit, pace, tmp_path):
    reactions = [
        ({}, {"A": 1}, "pace * unit"),
        ({"A": 1}, {"B": 1}, "1000 * pace * A"),
        ({"B": 1}, {}, "0.2 * pace * B"),
    ]
    made = document({"A": unit, "B": unit}, reactions, parameters={"unit": unit, "pace": pace})
    grn = mwi.reservoir(write(made, tmp_path / "m.xml"))
    assert grn.scales.mean == pytest.approx([unit / 1000, 5 * unit], rel=0.01)
    read = grn.scales.read(
        grn(grn.scales.place(torch.randn(500, 2, generator=torch.Generator().manual_seed(0))))
    )
    assert ((read.std(0) > 0.3) & (read.std(0) < 3)).all()
