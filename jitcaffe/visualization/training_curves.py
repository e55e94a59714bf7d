"""Loss and accuracy, read from a training log of ours or Caffe's, and plotted."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.errors import DataError, DefinitionError, import_optional
from jitcaffe.formats import FilePath, open_for_reading
from jitcaffe.formats.files import decode_text
from jitcaffe.tables import escape_control_characters

_NUMBER = r"([-+]?(?:nan|inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))"
_ITERATION = re.compile(r"\bIteration (\d+)(?:, Testing net \(#(\d+)\)|.*?, loss = " + _NUMBER + ")?")
_OUTPUT = re.compile(r"\b(Train|Test) net output #\d+: (.+?) = " + _NUMBER + r"( \(\* )?")
_MAX_PANELS = 12


class Curve(NamedTuple):
    output: str
    net: str  # "train", "test", or "test 1" and so on for further test nets


def read_curves(path: FilePath) -> dict[Curve, dict[int, float]]:
    """Values by iteration. An output of several values gives their mean, and a repeated iteration its last run."""
    points: dict[Curve, dict[int, list[float]]] = defaultdict(dict)
    totals: dict[int, float] = {}
    iteration = 0
    test_net = "test"
    seen: set[Curve] = set()  # since the last "Iteration" line
    with open_for_reading(path, "a training log") as file:
        for line in decode_text(file.read()).split("\n"):
            if match := _OUTPUT.search(line):
                curve = Curve(match[2], "train" if match[1] == "Train" else test_net)
                if curve not in seen:
                    points[curve][iteration] = []
                points[curve][iteration].append(float(match[3]))
                seen.add(curve)
            elif match := _ITERATION.search(line):
                iteration = int(match[1])
                seen = set()
                if match[2]:
                    test_net = f"test {match[2]}".removesuffix(" 0")
                if match[3]:
                    totals[iteration] = float(match[3])
        if not points and not totals:
            raise DataError("no line reports a loss or an output; is the solver's `display` set?")
    curves = {
        curve: {iteration: sum(samples) / len(samples) for iteration, samples in values.items()}
        for curve, values in points.items()
    }
    if totals and Curve("loss", "train") not in curves:
        curves = {Curve("loss", "train"): totals} | curves
    return curves


def create_figure(logs: Mapping[str, Mapping[Curve, Mapping[int, float]]], is_logarithmic: bool = False) -> Any:
    """A matplotlib figure with a panel for each output, losses first. `is_logarithmic` applies to the losses."""
    outputs = sorted(
        {curve.output: None for curves in logs.values() for curve in curves}, key=lambda name: "loss" not in name
    )
    if len(outputs) > _MAX_PANELS:
        raise DefinitionError(f"the logs have {len(outputs)} outputs; choose up to {_MAX_PANELS} of {outputs}")
    columns = min(len(outputs), 3 if len(outputs) > 4 else 2)
    rows = -(-len(outputs) // columns)
    figure = import_optional("matplotlib.figure", "plotting", "plot").Figure(
        (5.5 * columns, 3.8 * rows), layout="constrained"
    )
    colors: dict[str, str] = {}
    for number, output in enumerate(outputs, 1):
        panel = figure.add_subplot(rows, columns, number)
        lines = {}
        for log, curves in logs.items():
            for curve in (curve for curve in curves if curve.output == output):
                label = curve.net if len(logs) == 1 else f"{log}: {curve.net}"
                iterations, values = np.array(sorted(curves[curve].items())).T
                style = {"linewidth": 1} if curve.net == "train" else {"linewidth": 1.8}
                marker = "o" if len(values) < (2 if curve.net == "train" else 50) else None
                color = colors.setdefault(label, f"C{len(colors)}")
                (lines[label],) = panel.plot(iterations, values, color=color, marker=marker, markersize=3.5, **style)
        panel.set(
            title=_escape_text(output),
            xlabel="iteration",
            yscale="log" if is_logarithmic and "loss" in output else "linear",
        )
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.legend(lines.values(), map(_escape_text, lines), frameon=False)
    return figure


def _escape_text(text: str) -> str:
    """matplotlib reads dollar signs as the ends of a formula."""
    return escape_control_characters(text).replace("$", r"\$")
