"""The matrices of Winograd's F(m, r), which gives m outputs of an r-tap filter in m + r - 1 multiplications.

outputs = output @ ((filter @ taps) * (input @ inputs))
"""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from jitcaffe.kernels.cpu.runtime.tiles import Matrix

# The positive points for each tile side. Their negatives and infinity are added, and zero for an even side.
# Magnitudes that are close to each other's reciprocals keep rounding errors small.
INTERPOLATION_POINTS = {
    4: ("1",),
    6: ("5/8", "3/2"),
    7: ("5/16", "7/8", "13/8"),
    8: ("1", "2", "1/2"),
    9: ("1/4", "3/4", "9/8", "2"),
}


class TransformMatrices(NamedTuple):
    input: Matrix
    filter: Matrix
    output: Matrix


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _expand_polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The product of (x - root), lowest power first."""
    result = [Fraction(1)]
    for root in roots:
        result = [
            lower - root * same for lower, same in zip([Fraction(0), *result], [*result, Fraction(0)], strict=True)
        ]
    return result


@cache
def build_transform_matrices(outputs: int, taps: int) -> TransformMatrices:
    if outputs == taps == 1:
        return TransformMatrices(*[((1.0,),)] * 3)
    count = outputs + taps - 1
    points = [Fraction(0)] * (1 - count % 2) + [
        sign * Fraction(point) for point in INTERPOLATION_POINTS[count] for sign in (1, -1)
    ]
    other_points = [[other for other in points if other != point] for point in points]
    scales = [
        math.prod(point - other for other in remaining) for point, remaining in zip(points, other_points, strict=True)
    ]

    def build_vandermonde(terms: int, divisors: list[Fraction]) -> Matrix:
        rows = [
            [point**power / divisor for power in range(terms)] for point, divisor in zip(points, divisors, strict=True)
        ]
        return (*(tuple(map(float, row)) for row in rows), (0.0,) * (terms - 1) + (1.0,))

    interpolation = [[*_expand_polynomial(remaining), Fraction(0)] for remaining in other_points] + [
        _expand_polynomial(points)
    ]
    return TransformMatrices(
        input=tuple(tuple(map(float, row)) for row in interpolation),
        filter=build_vandermonde(taps, [Fraction(scale) for scale in scales]),
        output=transpose(build_vandermonde(outputs, [Fraction(1)] * len(points))),
    )
