"""The CPU's vector implementation of each formula primitive."""

from typing import Any

from jitcaffe.kernels.cpu.runtime import elementary, vector
from jitcaffe.kernels.formula import primitives

IMPLEMENTATIONS: dict[primitives.Primitive, Any] = {
    primitives.where: vector.where,
    primitives.filled: vector.filled,
    primitives.at_least: vector.at_least,
    primitives.at_most: vector.at_most,
    primitives.greatest: vector.greatest,
    primitives.sqrt: vector.sqrt,
    primitives.exp: elementary.exp,
    primitives.one_plus_exp: elementary.one_plus_exp,
    primitives.expm1: elementary.expm1,
    primitives.log: elementary.log,
    primitives.log1p: elementary.log1p,
    primitives.nearest_integer: elementary.nearest_integer,
}
