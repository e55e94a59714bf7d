"""The hash behind random masks, which gives the same bits on every device."""

import numpy as np

from jitcaffe.kernels.formula.inline import inline


@inline
def mix_bits(bits: np.uint32) -> np.uint32:
    """The finaliser of MurmurHash3. numba widens every result, and the casts let LLVM keep to 32-bit lanes."""
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))
