"""Small SBML models, written through libsbml, and libroadrunner's rates for them."""

import libsbml
import numpy as np


def _math(element, formula):
    tree = libsbml.parseL3Formula(formula)
    assert tree is not None, formula
    assert element.setMath(tree) == 0


def document(
    species,
    reactions=(),
    *,
    level=(3, 2),
    sizes=None,
    parameters=None,
    rates=None,
    rules=None,
    initial=None,
    functions=None,
):
    """A species is a concentration, or a dict of its settings. A reaction is `in, out, law`."""
    made = libsbml.SBMLDocument(*level)
    model, rates, rules = made.createModel(), rates or {}, rules or {}
    model.setId("model")
    for name, formula in (functions or {}).items():
        function = model.createFunctionDefinition()
        function.setId(name)
        _math(function, formula)
    for name, size in (sizes or {"cell": 1}).items():
        compartment = model.createCompartment()
        compartment.setId(name)
        compartment.setSize(size)
        compartment.setConstant(name not in {**rates, **rules})
    for name, given in species.items():
        settings = given if isinstance(given, dict) else {"InitialConcentration": given}
        defaults = {"Id": name, "Compartment": "cell", "Constant": False}
        defaults |= {"BoundaryCondition": False, "HasOnlySubstanceUnits": False}
        element = model.createSpecies()
        for key, value in (defaults | settings).items():
            assert getattr(element, f"set{key}")(value) == 0
    for name, value in (parameters or {}).items():
        parameter = model.createParameter()
        parameter.setId(name)
        parameter.setValue(value)
        parameter.setConstant(name not in {**rates, **rules})
    for number, reaction in enumerate(reactions):
        _reaction(model, f"reaction{number}", *reaction)
    for create, formulas in ((model.createRateRule, rates), (model.createAssignmentRule, rules)):
        for name, formula in formulas.items():
            rule = create()
            rule.setVariable(name)
            _math(rule, formula)
    for name, formula in (initial or {}).items():
        assignment = model.createInitialAssignment()
        assignment.setSymbol(name)
        _math(assignment, formula)
    return made


def _reaction(model, name, consumed, produced, formula, local=None):
    reaction = model.createReaction()
    reaction.setId(name)
    reaction.setReversible(False)
    reaction.setFast(False)
    for create, side in ((reaction.createReactant, consumed), (reaction.createProduct, produced)):
        for species, count in side.items():
            reference = create()
            reference.setSpecies(species)
            reference.setConstant(True)
            if isinstance(count, str):
                _math(reference.createStoichiometryMath(), count)
            else:
                reference.setStoichiometry(count)
    law = reaction.createKineticLaw()
    _math(law, formula)
    for key, value in (local or {}).items():
        parameter = law.createLocalParameter() if model.getLevel() == 3 else law.createParameter()
        parameter.setId(key)
        parameter.setValue(value)


def write(made, path):
    path.write_text(libsbml.writeSBMLToString(made), encoding="utf-8")
    return path


class Reference:
    def __init__(self, path, names):
        import roadrunner

        self._runner = roadrunner.RoadRunner(str(path))
        self._document = libsbml.readSBML(str(path))
        self._species = [self._document.getModel().getSpecies(name) for name in names]
        self._names = names
        pairs = zip(names, self._species, strict=True)
        self._keys = [f"[{n}]" if s and not s.getHasOnlySubstanceUnits() else n for n, s in pairs]
        self.initial = np.array([self._runner[key] for key in self._keys])

    def __call__(self, x, t):
        """roadrunner's state is in amounts, and ours is what each symbol means."""
        runner = self._runner
        runner.model.setTime(t)
        for key, value in zip(self._keys, x, strict=True):
            runner[key] = value
        parts = zip(self._names, self._keys, self._species, strict=True)
        sizes = [runner[s.getCompartment()] if key != name else 1 for name, key, s in parts]
        return np.array([runner[f"{name}'"] for name in self._names]) / sizes
