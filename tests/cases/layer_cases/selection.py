"""Cases for BatchReindex, Filter, Embed and ArgMax."""

import math

from jitcaffe.errors import DataError, DefinitionError, ShapeError
from layer_cases.case_types import Case, ErrorCase, create_constant, create_labels

SELECTOR = create_constant([[0.5], [0], [-1], [0]])
TIES = create_constant([[1, 3, 3, 2], [0, 0, 0, 0]])
EMBEDDING = "embed_param { input_dim: 5 num_output: 3 }"


def create_argmax_case(params, bottom, **expectations):
    return Case("ArgMax", f"argmax_param {{ {params} }}", [bottom], has_gradient=False, **expectations)


CASES = [
    Case("BatchReindex", "", [(4, 3, 2, 7), create_constant([3, 0, 0, 1.5, 3, 0])], top_shapes=[(6, 3, 2, 7)]),
    Case("BatchReindex", "", [(3, 9001), create_labels((5,), 3)]),
    Case("BatchReindex", "", [create_constant([5, 6, 7]), create_constant([2, 2, 0])], expected=[[7, 7, 5]]),
    Case(
        "Filter",
        "",
        [(4, 3, 2, 2), (4,), SELECTOR],
        tops=2,
        top_shapes=[(2, 3, 2, 2), (2,)],
        expected=lambda images, labels, selector: [images[::2], labels[::2]],
        constant_bottoms=(2,),
    ),
    Case("Filter", "", [(2, 3), create_constant([0, 0])], top_shapes=[(0, 3)], constant_bottoms=(1,)),
    Case("Embed", "embed_param { input_dim: 11 num_output: 37 }", [create_labels((6, 4), 11)], top_shapes=[(6, 4, 37)]),
    Case("Embed", "embed_param { input_dim: 50 num_output: 1 bias_term: false }", [create_labels((7,), 50)]),
    create_argmax_case("", (3, 5, 4, 7), top_shapes=[(3, 1, 1, 1)]),
    create_argmax_case("top_k: 5 out_max_val: true", (4, 1000), top_shapes=[(4, 2, 5)]),
    create_argmax_case("top_k: 37", create_labels((3, 37), 6)),
    create_argmax_case("axis: 1", create_labels((2, 21, 9, 11), 9), top_shapes=[(2, 1, 9, 11)]),
    create_argmax_case("axis: -2 out_max_val: true", (2, 3, 4, 5), top_shapes=[(2, 3, 1, 5)]),
    create_argmax_case("axis: 1 top_k: 3", (2, 21, 3, 5), top_shapes=[(2, 3, 3, 5)]),
    create_argmax_case("top_k: 2 out_max_val: true", TIES, expected=[[[2, 1], [3, 3], [3, 2], [0, 0]]]),
    create_argmax_case("axis: 0", create_constant([[1, -math.inf, 2], [1, -math.inf, 0]]), expected=[[1, 1, 0]]),
]

ERROR_CASES = [
    ErrorCase("BatchReindex", "", [(4, 3), create_constant([0, 4])], DataError, "index 4 at position 1 .* below 4"),
    ErrorCase("BatchReindex", "", [(0, 3), create_constant([0])], DataError, "index 0 at position 0 .* below 0"),
    ErrorCase("BatchReindex", "", [(4, 3), create_constant([[0]])], ShapeError, "one axis of indices"),
    ErrorCase("Filter", "", [(4, 3), (4, 3), SELECTOR], DefinitionError, "needs 2 tops"),
    ErrorCase("Filter", "", [(4, 3), (4, 2)], ShapeError, "one value for each item"),
    ErrorCase("Filter", "", [(5, 3), SELECTOR], ShapeError, "for 4 items"),
    ErrorCase("Embed", EMBEDDING, [create_constant([1, -1])], DataError, "index -1 at position 1"),
    ErrorCase("Embed", EMBEDDING, [create_constant([math.nan, 1])], DataError, "index nan at position 0"),
    ErrorCase("Embed", "embed_param { num_output: 3 }", [(2,)], DefinitionError, "input_dim must be above 0"),
    ErrorCase("ArgMax", "argmax_param { top_k: 4 axis: 1 }", [(2, 3, 5)], ShapeError, "from 1 to the 3 values"),
    ErrorCase("ArgMax", "argmax_param { top_k: 0 }", [(2, 3)], ShapeError, "not 0"),
]
