"""The op that element-wise fusion creates: several formulas composed, with intermediate results in registers."""

from functools import cache
from typing import Any, NamedTuple

from jitcaffe.kernels.formula.inline import Inline
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op
from jitcaffe.ops.elementwise import lower_formula


class Assignment(NamedTuple):
    """`result = formula(*arguments)`. An argument names an input, an attribute or an earlier result."""

    result: str
    formula: Any
    arguments: tuple[str, ...]


class _ComposedFormula(Inline):
    """A generated formula that executes `assignments` in order, and returns the last result."""

    def __init__(self, assignments: tuple[Assignment, ...]) -> None:
        results = {assignment.result for assignment in assignments}
        all_arguments = (name for assignment in assignments for name in assignment.arguments)
        parameters = tuple(dict.fromkeys(name for name in all_arguments if name not in results))

        namespace: dict[str, Any] = {"__name__": __name__}
        lines = [f"def composed({', '.join(parameters)}):"]
        for index, (result, formula, arguments) in enumerate(assignments):
            namespace[f"f{index}"] = formula
            lines.append(f"    {result} = f{index}({', '.join(arguments)})")
        lines.append(f"    return {assignments[-1].result}")
        exec("\n".join(lines), namespace)
        super().__init__(namespace["composed"], parameters)
        self._assignments = assignments

    def __repr__(self) -> str:
        return repr(self._assignments)


_get_composed_formula: Any = cache(_ComposedFormula)

# The attribute `assignments` defines the computation, and its last result is `y`.
formulas = Op("formulas", "")


@formulas.register_forward(is_elementwise=True)
def _lower_formulas(context: LoweringContext) -> list[Step]:
    return lower_formula(context, _get_composed_formula(context.attributes["assignments"]), ["y"])
