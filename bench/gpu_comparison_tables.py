"""The tables of the comparison in `on_gpu.py`: the differences between the engines' outputs, and their times."""

import itertools
import math
import statistics

import numpy as np
from gpu_comparison import get_result_path

from jitcaffe.tables import Table

LAYOUTS = "NCHW", "channels-last"
REFERENCE_VARIANT = f"float32 {LAYOUTS[0]}"
# The maximum relative errors of the scores and of any layer's gradient. A rounding error that flips a ReLU or a maximum
# changes a gradient by far more than itself, so the errors between PyTorch's own variants can widen the tolerance.
TOLERANCES = {"float32": np.array([1e-3, 2e-2]), "TF32": np.array([2e-2, 0.25])}
_PYTORCH_ERROR_FACTOR = 3
_MAX_TOLERANCE = 0.7  # a result of all zeros has a relative error of 1
# For each section of the table of times: `is_training`, the key of PyTorch's time, and the suffix of the row names.
_TIME_SECTIONS = (True, "seconds", ""), (False, "seconds", ""), (False, "graph seconds", ", graph")


def get_precision(arithmetic):
    """Return the PyTorch precision with which jitcaffe's `arithmetic` is compared."""
    return "TF32" if arithmetic == "tf32" else "float32"


def list_pytorch_variants(precision):
    return [f"{precision} {layout}" for layout in LAYOUTS]


def load_result(directory, workload, variant):
    """Return the saved arrays by name, or an empty dict if the engine saved none."""
    path = get_result_path(directory, workload, variant)
    return dict(np.load(path)) if path.exists() else {}


def compute_errors(result, reference):
    """Return the error of the scores and the maximum error of a gradient, relative to the reference's L2 norms."""

    def compute_error(name):
        actual = result[name].astype(float).ravel()
        expected = reference[name].astype(float).ravel()
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    gradient_errors = [compute_error(name) for name in reference if name.startswith("gradient")]
    return np.array([compute_error("scores"), np.max(gradient_errors, initial=0)])


def _create_error_cells(directory, workload, arithmetic):
    """Return the error of the scores, of the gradients and of PyTorch's own gradients, and the verdict."""
    precision = get_precision(arithmetic)
    result = load_result(directory, workload, arithmetic)
    reference = load_result(directory, workload, REFERENCE_VARIANT)
    pytorch_results = [load_result(directory, workload, variant) for variant in list_pytorch_variants(precision)]
    if not all([result, reference, *pytorch_results]):
        return "", "", "", "MISSING"
    errors = compute_errors(result, reference)
    pytorch_errors = np.max([compute_errors(pytorch_result, reference) for pytorch_result in pytorch_results], 0)
    tolerances = np.clip(_PYTORCH_ERROR_FACTOR * pytorch_errors, TOLERANCES[precision], _MAX_TOLERANCE)
    gradient_cells = [f"{error:.1e}" if error else "" for error in (errors[1], pytorch_errors[1])]
    return f"{errors[0]:.1e}", *gradient_cells, "agrees" if (errors <= tolerances).all() else "DIFFERS"


def check_agreement(directory, workloads, arithmetics):
    """Return a table of errors, and whether every result exists and agrees with PyTorch's in float32."""
    rows = [
        (workload["name"], arithmetic, *_create_error_cells(directory, workload, arithmetic))
        for workload, arithmetic in itertools.product(workloads, arithmetics)
    ]
    headings = "Workload", "Arithmetic", "Scores", "Gradients", "PyTorch's gradients", "Verdict"
    return Table(headings, rows, headings[2:5]).text(), all(row[-1] == "agrees" for row in rows)


def _load_best_milliseconds(directory, workload, variants, key):
    """Return the minimum time of `variants`, or NaN if any of them is missing."""
    results = [load_result(directory, workload, variant) for variant in variants]
    if not all(key in result for result in results):
        return math.nan
    return 1000 * min(float(result[key]) for result in results)


def _format_number(number, unit=""):
    return "-" if math.isnan(number) else f"{number:#.3g}".rstrip(".") + unit


def _compare_times(directory, workload, arithmetics, pytorch_key):
    """Return the milliseconds of PyTorch's precisions and then of `arithmetics`, and each arithmetic's speed-up."""
    pytorch_times = {
        precision: _load_best_milliseconds(directory, workload, list_pytorch_variants(precision), pytorch_key)
        for precision in TOLERANCES
    }
    jitcaffe_times = {
        arithmetic: _load_best_milliseconds(directory, workload, [arithmetic], "seconds") for arithmetic in arithmetics
    }
    speedups = [pytorch_times[get_precision(arithmetic)] / jitcaffe_times[arithmetic] for arithmetic in arithmetics]
    return [*pytorch_times.values(), *jitcaffe_times.values()], speedups


def format_time_table(directory, workloads, arithmetics):
    """Return a table of times, and of speed-ups over PyTorch's faster layout at the same precision.

    Training is compared with PyTorch's eager mode, and inference also with a CUDA graph.
    """
    variant_names = [*(f"PyTorch {precision}" for precision in TOLERANCES), *arithmetics]
    rows = []
    for is_training, pytorch_key, suffix in _TIME_SECTIONS:
        section_speedups = []
        for workload in workloads:
            if workload["is_training"] != is_training:
                continue
            times, speedups = _compare_times(directory, workload, arithmetics, pytorch_key)
            section_speedups.append(speedups)
            speedup_cells = [_format_number(speedup, "x") for speedup in speedups]
            rows.append((workload["name"] + suffix, *map(_format_number, times), *speedup_cells))
        means = [math.exp(statistics.fmean(np.log(column))) for column in zip(*section_speedups, strict=True)]
        empty_cells = [""] * len(variant_names)
        rows.append(("geometric mean", *empty_cells, *(_format_number(mean, "x") for mean in means)))
    headings = "Workload", *(f"{name} ms" for name in variant_names), *(f"{name} speed-up" for name in arithmetics)
    return Table(headings, rows, headings[1:]).text()
