"""Synthetic handwritten digits, which replace MNIST when no data set is available."""

import numpy as np

_IMAGE_SIZE = 28
_SAMPLES_PER_STROKE = 48

# Each digit as one stroke through (column, row) points of a grid that is 0 to 4 wide and 0 to 8 high.
_STROKES = (
    "20 02 06 28 46 42 20",
    "12 20 28",
    "02 10 30 42 34 08 48",
    "01 20 42 24 46 28 07",
    "45 05 30 38",
    "40 00 04 23 45 37 28 07",
    "30 12 06 28 46 34 15",
    "00 40 24 18",
    "24 02 20 42 24 06 28 46 24",
    "33 14 02 20 42 36 28",
)


def draw_digits(count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` uint8 images of shape 1 x 28 x 28, and their labels."""
    labels = generator.integers(len(_STROKES), size=count)
    samples = np.empty((count, _SAMPLES_PER_STROKE, 2), np.float32)
    for digit, stroke in enumerate(_STROKES):
        vertices = np.array([[int(point[0]) - 2, int(point[1]) - 4] for point in stroke.split()])
        jittered_vertices = vertices + generator.normal(0, 0.4, (np.count_nonzero(labels == digit), *vertices.shape))
        samples[labels == digit] = _create_interpolation_matrix(vertices) @ jittered_vertices
    affine_matrices = np.diag([2.6, 2.2]) + generator.normal(0, 0.3, (count, 2, 2))
    centers = generator.normal((_IMAGE_SIZE - 1) / 2, 1, (count, 1, 2))
    samples = (samples @ affine_matrices + centers).astype(np.float32)
    # Each sample's footprint is separable, so one matrix multiplication sums all footprints of a digit.
    stroke_widths = generator.uniform(0.8, 1.4, (count, 1, 1)).astype(np.float32)
    columns = _compute_footprints(samples[..., 0], stroke_widths)
    rows = _compute_footprints(samples[..., 1], stroke_widths)
    pixels = np.minimum(rows.transpose(0, 2, 1) @ columns * 160, 255)
    return pixels.astype(np.uint8)[:, np.newaxis], labels


def _compute_footprints(coordinates: np.ndarray, stroke_widths: np.ndarray) -> np.ndarray:
    """Each sample's intensity at every pixel along one axis: a parabola around its coordinate, clamped at zero."""
    distances = coordinates[..., np.newaxis] - np.arange(_IMAGE_SIZE, dtype=np.float32)
    return np.maximum(0, 1 - np.square(distances / (1.4 * stroke_widths)))


def _create_interpolation_matrix(vertices: np.ndarray) -> np.ndarray:
    """The matrix that maps a polyline's `vertices` to evenly spaced samples along it."""
    distances = np.r_[0, np.linalg.norm(np.diff(vertices, axis=0), axis=1).cumsum()]
    sample_distances = np.linspace(0, distances[-1], _SAMPLES_PER_STROKE)
    return np.stack([np.interp(sample_distances, distances, weights) for weights in np.eye(len(vertices))], axis=1)
