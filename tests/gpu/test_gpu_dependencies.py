"""The edges of a CUDA graph order exactly the operations that conflict."""

import itertools

import numpy as np
import pytest

from jitcaffe.kernels.cuda.runtime.dependencies import ALL_MEMORY, Operation, find_dependencies


def draw_regions(random, max_count):
    starts = random.integers(60, size=random.integers(max_count + 1)).tolist()
    return [ALL_MEMORY if random.random() < 0.02 else (start, start + int(random.integers(1, 6))) for start in starts]


def has_overlap(first_regions, second_regions):
    return any(a[0] < b[1] and b[0] < a[1] for a, b in itertools.product(first_regions, second_regions))


def compute_ancestors(dependencies):
    ancestors = []
    for indices in dependencies:
        ancestors.append(set(indices).union(*(ancestors[index] for index in indices)))
    return ancestors


@pytest.mark.parametrize("seed", range(20))
def test_dependencies_are_the_transitive_reduction_of_the_conflicts(seed):
    random = np.random.default_rng(seed)
    operations = [Operation(None, draw_regions(random, 3), draw_regions(random, 2)) for _ in range(40)]
    conflicts = [
        [
            index
            for index, earlier in enumerate(operations[:position])
            if has_overlap(earlier.writes, [*later.reads, *later.writes]) or has_overlap(earlier.reads, later.writes)
        ]
        for position, later in enumerate(operations)
    ]
    dependencies = find_dependencies(operations)
    ancestors = compute_ancestors(dependencies)
    assert ancestors == compute_ancestors(conflicts)
    for indices in dependencies:
        assert not any(first in ancestors[second] for first, second in itertools.permutations(indices, 2))
