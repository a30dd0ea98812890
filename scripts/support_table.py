"""Print the manual's table of which tool works on which model: python -m scripts.support_table

It is made from the rows, the forms and the checks of the conformance suite, which runs them all.
"""

from tests.conformance.architectures import FORMS, ROWS
from tests.conformance.test_architectures import CHECKS, is_refused


def table() -> str:
    lines = [["`model_type`", "Checked as", "Tools"], ["---"] * 3]
    for family, row in ROWS.items():
        forms = [form for form in FORMS if row.hooked or form != "HookedTransformer"]
        refused = [
            check.__name__.replace("_", " ") for check in CHECKS if is_refused(family, check)
        ]
        tools = f"all but those for {' and '.join(refused)}" if refused else "all"
        lines.append([f"`{family}`", ", ".join(forms), tools])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    print(table())
