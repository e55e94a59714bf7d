"""The losses and Accuracy."""

import math

import numpy as np

from jitcaffe.errors import DataError, DefinitionError, FileError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_constant, create_labels, create_uniform

ROWS = [(6, 37), create_labels((6,), 37)]
FEW_CLASSES = [(2, 3, 5, 7), create_labels((2, 1, 5, 7), 3, 255)]
MANY_CLASSES = [(2, 21, 3, 4), create_labels((2, 3, 4), 21, *[255] * 7)]
IGNORE_LABEL = "loss_param { ignore_label: 255 }"
# Each of the three labels that are not ignored has a loss of log(2).
UNIFORM_PREDICTIONS = [create_constant(np.zeros((2, 2, 2))), create_constant([[0, 1.5], [255, -0.5]])]
SCORES = create_constant([[3, 2, 1], [1, 2, 3], [2, 2, 1], [0, 5, 1]])
PAIRS = [create_uniform((9, 5), 0, 1), create_uniform((9, 5), 0, 1), create_labels((9,), 2)]


def create_normalization_case(type_name, bottoms, normalization, divisor):
    params = f"loss_param {{ ignore_label: 255 {normalization} }}"
    return Case(type_name, params, bottoms, top_shapes=[()], expected=[3 * math.log(2) / divisor])


CASES = [
    Case("SoftmaxWithLoss", "", ROWS),
    Case("SoftmaxWithLoss", IGNORE_LABEL, FEW_CLASSES),
    Case("SoftmaxWithLoss", IGNORE_LABEL, MANY_CLASSES, tops=2, top_shapes=[(), (2, 21, 3, 4)], constant_tops=(1,)),
    Case("SoftmaxWithLoss", "", [(3, 4, 50, 60), create_labels((3, 50, 60), 4)]),
    Case("SoftmaxWithLoss", "softmax_param { axis: -1 }", [(2, 3, 5), create_labels((2, 3), 5)]),
    Case("SoftmaxWithLoss", IGNORE_LABEL, [(2, 3), create_constant([255, 255])], expected=[0]),
    Case(
        "SoftmaxWithLoss",
        "",
        [create_constant([[0, 1000]]), create_constant([0])],
        expected=[126 * math.log(2)],
        has_gradient=False,
    ),
    create_normalization_case("SoftmaxWithLoss", UNIFORM_PREDICTIONS, "", 3),
    create_normalization_case("SoftmaxWithLoss", UNIFORM_PREDICTIONS, "normalization: FULL", 4),
    create_normalization_case("SoftmaxWithLoss", UNIFORM_PREDICTIONS, "normalization: NONE normalize: true", 1),
    create_normalization_case("SoftmaxWithLoss", UNIFORM_PREDICTIONS, "normalize: false", 2),
    Case("InfogainLoss", "", [*ROWS, create_uniform((37, 37), 0, 1)]),
    Case("InfogainLoss", IGNORE_LABEL, [*FEW_CLASSES, (1, 1, 3, 3)], tops=2, constant_tops=(1,)),
    Case("InfogainLoss", "infogain_loss_param { axis: 2 }", [(2, 3, 4), create_labels((2, 3), 4), (4, 4)]),
    create_normalization_case(
        "InfogainLoss", [*UNIFORM_PREDICTIONS, create_constant(np.eye(2))], "normalization: BATCH_SIZE", 2
    ),
    Case("MultinomialLogisticLoss", "", [create_uniform((6, 5, 2, 2), 0.1, 1), create_labels((6, 1, 1, 1), 20)]),
    Case(
        "MultinomialLogisticLoss",
        "",
        [create_constant([[0, 1]]), create_constant([0])],
        expected=[math.log(1e20)],
        has_gradient=False,
    ),
    Case("HingeLoss", "", ROWS),
    Case("HingeLoss", "hinge_loss_param { norm: L2 }", [(3, 4, 2, 2), create_labels((3,), 16)]),
    Case("SigmoidCrossEntropyLoss", "", [(2, 3, 5, 7), create_uniform((2, 105), 0, 1)]),
    Case("SigmoidCrossEntropyLoss", IGNORE_LABEL, [(2, 3, 5, 7), create_labels((2, 3, 5, 7), 2, 255)]),
    Case(
        "SigmoidCrossEntropyLoss",
        "",
        [create_constant([[-500, 500, 500]]), create_constant([[0, 1, 0]])],
        expected=[500],
    ),
    create_normalization_case(
        "SigmoidCrossEntropyLoss", [create_constant(np.zeros((2, 2))), UNIFORM_PREDICTIONS[1]], "", 2
    ),
    create_normalization_case(
        "SigmoidCrossEntropyLoss", [create_constant(np.zeros((2, 2))), UNIFORM_PREDICTIONS[1]], "normalize: true", 3
    ),
    Case("EuclideanLoss", "", [(2, 3, 5, 7), (2, 105)], top_shapes=[()]),
    Case("EuclideanLoss", "", [create_constant([1, 5]), create_constant([[3], [1]])], expected=[5]),
    Case("ContrastiveLoss", "", PAIRS, slack=300),  # Caffe's gradient adds 1e-4 to the distance
    Case("ContrastiveLoss", "contrastive_loss_param { margin: 0.75 legacy_version: true }", PAIRS),
    Case("Accuracy", "accuracy_param { top_k: 20 }", ROWS, has_gradient=False),
    Case("Accuracy", "accuracy_param { top_k: 50 }", [(90, 200), create_labels((90,), 200)], has_gradient=False),
    Case("Accuracy", "accuracy_param { ignore_label: 255 }", FEW_CLASSES, tops=2, has_gradient=False),
    Case("Accuracy", "accuracy_param { ignore_label: 255 top_k: 9 }", MANY_CLASSES, tops=2, has_gradient=False),
    Case("Accuracy", "accuracy_param { axis: 0 }", [(3, 40), create_labels((40,), 3)], has_gradient=False),
    # The tie in the third row counts against its label.
    Case(
        "Accuracy",
        "",
        [SCORES, create_constant([0, 0, 0, 1])],
        tops=2,
        expected=[0.5, [1 / 3, 1, 0]],
        has_gradient=False,
    ),
    Case(
        "Accuracy",
        "accuracy_param { ignore_label: 1 }",
        [SCORES, create_constant([1] * 4)],
        expected=[0],
        has_gradient=False,
    ),
]

CLASSIFIERS = "SoftmaxWithLoss", "MultinomialLogisticLoss", "HingeLoss", "Accuracy"

ERROR_CASES = [
    *(
        ErrorCase(name, "", [(2, 3), create_constant([0, 3])], DataError, r"label 3 \(at position 1\)")
        for name in CLASSIFIERS
    ),
    *(
        ErrorCase(name, "", [(2, 3), (2, 3)], ShapeError, "a label for each of its 2 predictions")
        for name in CLASSIFIERS
    ),
    *(
        ErrorCase(
            "SoftmaxWithLoss",
            IGNORE_LABEL,
            [(2, 3), create_constant([255, label])],
            DataError,
            f"label {label} .*ignore_label",
        )
        for label in (-1, math.nan, math.inf, 256)
    ),
    ErrorCase("SoftmaxWithLoss", "", [(2, 0), create_constant([0, 0])], DataError, "with 0 classes"),
    ErrorCase("SoftmaxWithLoss", "", ROWS, DefinitionError, "cannot work in place", in_place=True),
    ErrorCase("InfogainLoss", "", [(2, 3), create_constant([0, -4]), (3, 3)], DataError, "label -4"),
    ErrorCase("InfogainLoss", "", [*ROWS, (3, 3)], ShapeError, "must be 37 by 37"),
    ErrorCase("InfogainLoss", "", ROWS, DefinitionError, "needs its matrix"),
    ErrorCase("InfogainLoss", 'infogain_loss_param { source: "absent" }', ROWS, FileError, "absent"),
    ErrorCase("Accuracy", "accuracy_param { top_k: 38 }", ROWS, ShapeError, "only 37 classes"),
    ErrorCase("EuclideanLoss", "", [(2, 3), (3, 2)], ShapeError, "same first axis"),
    ErrorCase("EuclideanLoss", "", [(), ()], ShapeError, "same first axis"),
    ErrorCase("EuclideanLoss", "", [(2, 3), (2, 4)], ShapeError, "same number of elements"),
    ErrorCase("SigmoidCrossEntropyLoss", "", [(2, 3), (2,)], ShapeError, "same number of elements"),
    ErrorCase("ContrastiveLoss", "", [(2, 3), (2, 4), (2,)], ShapeError, "same number of elements"),
    ErrorCase("ContrastiveLoss", "", [(2, 3), (2, 3), (1,)], ShapeError, "each of its 2 pairs"),
]
