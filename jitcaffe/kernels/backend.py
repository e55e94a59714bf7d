"""The interface between ops and devices. `CpuBackend` and `CudaBackend` implement it.

A backend's methods compute nothing themselves. They return steps, which `build_executable` makes runnable.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from jitcaffe.kernels import composites
from jitcaffe.kernels.descriptors.detection import (
    AnchorPredictions,
    CellPredictions,
    NmsCandidates,
    NmsConfig,
    PriorPredictions,
)
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.fused_block import FusedConvolution
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, ImageView, WeightSource, Window
from jitcaffe.kernels.descriptors.groups import RowGroups
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, Output
from jitcaffe.kernels.descriptors.pooling import WindowIndices
from jitcaffe.kernels.descriptors.regions import Bins
from jitcaffe.kernels.formula.inline import Formula
from jitcaffe.kernels.runtime.device_context import GpuDevice
from jitcaffe.kernels.runtime.memory import Buffer, Pointer
from jitcaffe.kernels.runtime.steps import Executable, PythonStep, Step, Steps
from jitcaffe.kernels.runtime.workspace import Workspace


class DepthwiseFusion(Protocol):
    """A backend's fusion of a depthwise convolution with the pointwise ones around it, in tiles of rows.

    `shapes` holds the shape of the input, and then that of each convolution's output.
    """

    def supports_windows(self, windows: Sequence[Window], /) -> bool:
        """Whether a depthwise convolution with these windows can be fused."""

    def choose_tile_height(
        self, row_windows: Sequence[Window], shapes: Sequence[tuple[int, ...]], itemsize: int, /
    ) -> int:
        """The output rows in each tile, or 0 if fusion would not be faster."""

    def convolve(
        self,
        x: ImageView,
        y: ImageView,
        convolutions: Sequence[FusedConvolution],
        shapes: Sequence[tuple[int, ...]],
        tile_height: int,
        /,
    ) -> Steps:
        """Compute `y` from `x` by applying the `convolutions` in order."""


class Backend(Protocol):
    """What every device provides."""

    depthwise_fusion: DepthwiseFusion | None

    @property
    def device(self) -> GpuDevice | None:
        """The GPU, or None for the CPU."""

    @property
    def host(self) -> "HostBackend":
        """The backend for work that has only CPU kernels. This backend's `build_executable` accepts its steps."""

    def build_executable(self, steps: Iterable[Step], workspace: Workspace | None = None) -> Executable:
        """Load the kernels of `steps`, and allocate their temporaries in `workspace`."""

    def get_convolution_algorithm(self, steps: Sequence[Step]) -> str:
        """The name of the algorithm that a convolution's `steps` use: "direct", "depthwise" or "winograd"."""

    # Copies and element-wise formulas

    @staticmethod
    def copy_strided(dst: Pointer, src: Pointer, axes: Iterable[tuple[int, int, int]], /) -> Steps:
        """Copy between strided views. Each of the `axes` is a (size, stride in `dst`, stride in `src`)."""

    @staticmethod
    def map_elementwise(
        formula: Formula, rows: int, columns: int, inputs: Sequence[Input], outputs: Sequence[Output], /
    ) -> Steps:
        """`outputs = formula(*inputs)` at each row and column. An output may alias an input.

        Any `ColumnSums` come last among the `outputs`.
        """

    @staticmethod
    def sum_rows(formula: Formula, rows: int, columns: int, inputs: Sequence[Input], sums: Pointer, /) -> Steps:
        """`sums[row]` is the sum of `formula(*inputs)` along that row."""

    @staticmethod
    def sum_channel_windows(
        term: Formula,
        formula: Formula,
        rows: int,
        channels: int,
        size: int,
        inputs: Sequence[Input],
        outputs: Sequence[MatrixView],
        /,
    ) -> Step:
        """`outputs = formula(sums, *inputs)`, where `sums` adds `term(*inputs)` over `size` channels around each."""

    @staticmethod
    def generate_random_mask(key: Pointer, y: Pointer, count: int, ratio: float, value: float, /) -> Step:
        """Set each element of `y` to 0 with probability `ratio` < 1, else to `value`. `key` holds a 64-bit seed."""

    # GEMM and convolution

    @staticmethod
    def multiply_matrices(
        c: StridedMatrix, a: StridedMatrix, b: StridedMatrix, /, epilogue: Epilogue | None = None
    ) -> Steps:
        """`c = epilogue(a @ b)`, for operands that change from run to run. The rows of `c` are contiguous."""

    @staticmethod
    def multiply_by_weights(
        y: StridedMatrix, x: StridedMatrix, weights: WeightSource, is_input_major: bool, epilogue: Epilogue, /
    ) -> Steps:
        """`y = epilogue(x @ weights)`. The weights are (inputs, outputs) if `is_input_major`, else the transpose."""

    @staticmethod
    def convolution_forward(
        descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, /, algorithm: str | None = None
    ) -> Steps:
        """Compute `descriptor.y` from `descriptor.x`. `algorithm` is "direct", "winograd" or None for the fastest."""

    @staticmethod
    def convolution_backward_data(
        descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, /, algorithm: str | None = None
    ) -> Steps:
        """Compute `descriptor.x` from `descriptor.y`: the input gradient of a convolution, or a deconvolution."""

    @staticmethod
    def convolution_backward_weights(
        descriptor: ConvolutionDescriptor, gradient: Pointer, /, algorithm: str | None = None
    ) -> Steps:
        """`descriptor.y` holds the gradient of the output. The result is in Caffe's order."""

    @staticmethod
    def col2im(maps: ImageView, columns: Pointer, windows: Sequence[Window], counts: Sequence[int], /) -> Steps:
        """Sum `columns`, which has `counts` windows along each axis, into the single-channel `maps`."""

    # Pooling

    @staticmethod
    def max_pool_forward(
        x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer, /
    ) -> Step:
        """`choices` is null, or has the layout of `y` and receives the tap index of each window's first maximum.

        A tap index is the sum of the pair's values in the two `window_indices`.
        """

    @staticmethod
    def max_pool_backward(
        x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], choices: Pointer, /
    ) -> Step:
        """Accumulate the output gradient `x` into the input gradient `y`, through the reversed `window_indices`.

        An element of `x` contributes where `choices`, which has its layout, equals the pair's tap index.
        """

    @staticmethod
    def sum_weighted_windows(x: ImageView, y: ImageView, window_indices: Sequence[WindowIndices], /) -> Step:
        """Sum each window of `x` into `y`. An input's weight is the product of its values in the `window_indices`."""

    @staticmethod
    def sample_windows(
        x: ImageView, y: ImageView, windows: tuple[Window, Window], random_values: Pointer, choices: Pointer, /
    ) -> Step:
        """Stochastic pooling. `random_values` are uniform in [0, 1), and `choices` receives the sampled tap indices.

        Both have the layout of `y`, which is contiguous.
        """

    # Classification and losses. An `index` holds each position's class, or -1 where the position is ignored.

    @staticmethod
    def softmax_forward(x: Pointer, y: Pointer, outer: int, classes: int, inner: int, /) -> Step:
        """Both arrays are dense, of shape (outer, classes, inner). They may be the same."""

    @staticmethod
    def softmax_backward(dy: Pointer, y: Pointer, dx: Pointer, view: ChannelView, /) -> Step:
        """`dx` from `dy` and the softmax `y`. All three are dense, with the axes of `view`."""

    @staticmethod
    def softmax_loss_backward(
        probabilities: Pointer, index: Pointer, dy: Pointer, divisor: Pointer, dx: Pointer, view: ChannelView, /
    ) -> Step:
        """`dx = (probabilities - one_hot(index)) * dy[0] / divisor[0]`, and zero at ignored positions."""

    @staticmethod
    def read_labels(
        labels: Pointer, index: Pointer, count: Pointer, size: int, classes: int, ignored: float, /
    ) -> Step:
        """Convert `size` labels to `index`. `count[0]` receives the number that differ from `ignored`.

        It receives NaN if one of those is outside `range(classes)`.
        """

    @staticmethod
    def gather_class_scores(x: Pointer, index: Pointer, y: Pointer, view: ChannelView, /) -> Step:
        """`y[position]` is the score of class `index[position]`, or 1 at an ignored position."""

    @staticmethod
    def scatter_class_scores(x: Pointer, index: Pointer, y: Pointer, rows: int, classes: int, /) -> Step:
        """`y[row] = one_hot(index[row]) * x[row]`."""

    @staticmethod
    def gather_class_rows(matrix: Pointer, index: Pointer, y: Pointer, rows: int, classes: int, /) -> Step:
        """`y[row] = matrix[index[row]]` for a square `matrix`, or zeros at an ignored position."""

    @staticmethod
    def find_top_k_hits(x: Pointer, index: Pointer, hits: Pointer, view: ChannelView, top_k: int, /) -> Steps:
        """`hits[position]` is 1 if at most `top_k` scores are >= that of its class, itself included, and else 0."""

    @staticmethod
    def compute_class_means(x: Pointer, index: Pointer, means: Pointer, size: int, classes: int, /) -> Step:
        """The mean of `x` over the positions of each class, or 0 if there are none."""

    @staticmethod
    def compute_squared_distances(
        a: Pointer, b: Pointer, difference: Pointer, squares: Pointer, count: int, chunk_count: int, chunk_size: int, /
    ) -> Step:
        """`squares[chunk]` is the sum of `(a - b) ** 2` over `chunk_size` elements; the last chunk may be shorter.

        `difference` receives `a - b` unless it is null.
        """

    # Indexing and ranking

    @staticmethod
    def gather_rows(y: Pointer, x: Pointer, indices: Pointer, bias: Pointer, rows: int, columns: int, /) -> Step:
        """`y[row] = x[indices[row]] + bias`, where the bias may be null."""

    @staticmethod
    def sum_row_groups(y: Pointer, x: Pointer, groups: RowGroups, columns: int, /, adds: bool = False) -> Step:
        """Store the sum of each group's rows of `x` in `y[group]`, or accumulate it there if `adds` is set."""

    @staticmethod
    def find_column_maxima(x: Pointer, view: ChannelView, indices: Pointer, values: Pointer, /) -> Step:
        """The maximum and argmax along the channel axis of `view`, for `x` in Caffe's order."""

    @staticmethod
    def find_row_top_k(
        x: MatrixView, rows: int, columns: int, k: int, indices: MatrixView, values: MatrixView, /
    ) -> Step:
        """The `k` largest values of each row and their indices, in descending order."""

    # Forks' layers

    @staticmethod
    def decode_priors(boxes: Pointer, predictions: PriorPredictions, /) -> Step:
        """Write the corners of each of SSD's boxes to `boxes`."""

    @staticmethod
    def decode_anchors(boxes: Pointer, scores: Pointer, predictions: AnchorPredictions, /) -> Step:
        """Write the corners and the score of each of Faster R-CNN's boxes."""

    @staticmethod
    def decode_cells(boxes: Pointer, scores: Pointer, labels: Pointer, predictions: CellPredictions, /) -> Step:
        """Write the corners, the score and the label of each of YOLO's boxes."""

    @staticmethod
    def roi_pool_forward(x: ImageView, bins: Bins, y: Pointer, choices: Pointer, /) -> Steps:
        """All operands are contiguous and channels-last.

        `choices`, which may be null, gets the pixel index of each bin's first maximum. An empty bin gives 0 and -1.
        """

    @staticmethod
    def roi_pool_backward(dx: ImageView, bins: Bins, dy: Pointer, choices: Pointer, /) -> Steps:
        """Overwrite `dx`. Each element is summed in the order of the regions, and then of their bins."""

    @staticmethod
    def psroi_pool_forward(x: ImageView, bins: Bins, y: Pointer, /) -> Steps:
        """Position-sensitive means. Both operands are in Caffe's order, and each channel of `x` serves one bin."""

    @staticmethod
    def psroi_pool_backward(dx: ImageView, bins: Bins, dy: Pointer, /) -> Steps:
        """Overwrite `dx`. Each element is summed in the order of the regions."""

    @staticmethod
    def unpool_forward(x: ImageView, choices: Pointer, y: ImageView, /) -> Steps:
        """Overwrite `y`. Where several elements of `x` choose one pixel, the last of them is stored."""

    @staticmethod
    def unpool_backward(dx: ImageView, choices: Pointer, dy: ImageView, /) -> Steps:
        """Gather each element of `dx` from the pixel of `dy` that `choices` names."""

    # Composites, which a backend inherits

    def fill_strided(self, dst: Pointer, axes: Iterable[tuple[int, int]], value: float = 0) -> Steps:
        return composites.fill_strided(self.copy_strided, dst, axes, value)

    def copy_matrix(self, dst: StridedMatrix, src: StridedMatrix) -> Steps:
        return composites.copy_matrix(self.copy_strided, dst, src)

    def convert_layout(self, dst: TensorView, src: TensorView, count: int) -> Steps:
        return composites.convert_layout(self.copy_strided, dst, src, count)

    def pad_image(self, x: ImageView, pad_before: Sequence[int], ends: Sequence[int]) -> tuple[ImageView, Steps]:
        return composites.pad_image(self.copy_strided, x, pad_before, ends)


class HostBackend(Backend, Protocol):
    """The CPU, which also does the work that no GPU kernel does."""

    def get_vector_lanes(self, dtype: np.dtype) -> int:
        """The elements of `dtype` in a SIMD register."""

    def has_kernel_steps(self, steps: Iterable[Step]) -> bool:
        """Whether any of `steps` is a compiled CPU kernel."""

    @staticmethod
    def group_rows(indices: Pointer, rows: int, count: int, /) -> tuple[RowGroups, Step]:
        """Group the rows by their `indices`, which are below `count`. Return the groups and their step."""

    @staticmethod
    def suppress_non_maxima(
        candidates: NmsCandidates, labels: Pointer, config: NmsConfig, rows: Pointer, counts: Pointer, /
    ) -> Steps:
        """Write `counts[image]` detections per image to `rows`, sorted by class and then score, and zero the rest.

        `labels` is null, or has shape (images, locations) and replaces the class index in each detection.
        """


class ScalarDownload(Protocol):
    """An asynchronous read of one element from a GPU."""

    def start(self) -> None:
        """Enqueue the copy, after the work that has been launched so far."""

    def wait(self) -> float:
        """Block until the copy is done, but not for the work that was launched after it."""


class GpuBackend(Backend, Protocol):
    """A device with its own memory, whose steps run asynchronously on one stream."""

    @property
    def device(self) -> GpuDevice:
        """The GPU that runs the steps."""

    @property
    def stream(self) -> Any:
        """The stream, for libraries that enqueue work of their own."""

    def get_device_uuid(self) -> str:
        """Identifies the GPU across hosts and values of CUDA_VISIBLE_DEVICES."""

    def defer_launches(self) -> AbstractContextManager[list[PythonStep]]:
        """Join the block's launches into one graph. The list collects its CHECK steps, for the caller to run."""

    def make_conditional(self, step: Step, condition: Pointer) -> Step:
        """A step from `map_elementwise` without sums, changed to do nothing unless `condition[0]` is finite."""

    def create_download(self, src: Pointer) -> ScalarDownload:
        """A reusable download of `source[0]`."""

    def acquire_buffer(self, buffer: Buffer) -> None:
        """Make the device's copy of `buffer` the only current one, without blocking. The device must be entered."""

    def get_array_view(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        """A device array over the device's copy of `buffer`, whether current or not. The device must be entered."""

    def export_array(self, buffer: Buffer, shape: tuple[int, ...]) -> Any:
        """`buffer` as a device array that users may read and write on any stream. It synchronizes the device."""
