"""Random nets of fusable layers and of layers that prevent fusion."""

from typing import NamedTuple

from google.protobuf import text_format

import jitcaffe
from jitcaffe.proto.caffe_pb2 import NetParameter

_NEAR_ONE_FILLER = 'filler { type: "uniform" min: 0.5 max: 1.5 }'
_SMALL_FILLER = '{ type: "uniform" min: -0.5 max: 0.5 }'
_FILLERS = f'weight_filler {{ type: "xavier" }} bias_filler {_SMALL_FILLER}'
_GLOBAL_LEVEL = 9  # the level of a blob with one pixel


class HalvingLayer(jitcaffe.Layer):
    """A Python layer, which splits a net into two plan segments."""

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff / 2


class FeatureMap(NamedTuple):
    """A blob. Blobs with the same `level` have the same height and width for any input size."""

    name: str
    channels: int
    level: int


class _Builder:
    def __init__(self, random, widths):
        self.random = random
        self.widths = widths
        self.net = NetParameter()
        self.maps = []
        self.used = set()

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def draw_boolean(self, probability):
        return self.random.random() < probability

    def add_layer(self, layer_type, bottoms, settings="", channels=None, level=None, may_be_in_place=False):
        """Append a layer and return its first top. `channels` lists the channel count of each top."""
        x = bottoms[0]
        name = f"{layer_type.lower()}{len(self.net.layer)}"
        level = x.level if level is None else level
        tops = [FeatureMap(f"{name}_{index}", count, level) for index, count in enumerate(channels or [x.channels])]
        in_place = may_be_in_place and x not in self.used and self.draw_boolean(0.6)
        layer = self.net.layer.add(name=name, type=layer_type, bottom=[blob.name for blob in bottoms])
        layer.top[:] = [x.name] if in_place else [top.name for top in tops]
        text_format.Merge(settings, layer)
        self.used.update(bottoms[in_place:])
        if in_place:
            return x
        self.maps += tops
        return tops[0]

    def add_convolution(self, x):
        size = self.choose([1, 1, 3, 3, 5])
        dilation = self.choose([1, 1, 1, 2])
        outputs = self.choose(self.widths)
        groups = 1
        if self.draw_boolean(0.2):
            outputs, groups, size, dilation = x.channels, x.channels, 3, 1
        elif self.draw_boolean(0.2) and not (x.channels % 2 or outputs % 2):
            groups = 2
        stride = 2 if x.level == 0 and self.draw_boolean(0.2) else 1
        layer_type = "Deconvolution" if stride == 1 and self.draw_boolean(0.15) else "Convolution"
        has_bias = self.draw_boolean(0.7)
        rate = self.choose([1, 1, 1, 0])
        shared = f'name: "{layer_type}{x.channels, outputs, groups, size, rate}"' if self.draw_boolean(0.5) else ""
        window = f"kernel_size: {size} pad: {size // 2 * dilation} dilation: {dilation} stride: {stride}"
        settings = f"num_output: {outputs} group: {groups} bias_term: {has_bias} {window} {_FILLERS}"
        settings = f"param {{ {shared} lr_mult: {rate} }} convolution_param {{ {settings} }}"
        return self.add_layer(layer_type, [x], settings, [outputs], x.level + stride - 1)

    def add_batch_norm(self, x):
        settings = "batch_norm_param { eps: 0.01 %s }" % self.choose(["", "", "use_global_stats: true"])  # noqa: UP031
        return self.add_layer("BatchNorm", [x], settings, may_be_in_place=True)

    def add_scale(self, x):
        settings = (
            f"scale_param {{ {_NEAR_ONE_FILLER} bias_term: {self.draw_boolean(0.7)} bias_filler {_SMALL_FILLER} }}"
        )
        return self.add_layer("Scale", [x], settings, may_be_in_place=True)

    def add_bias(self, x):
        return self.add_layer("Bias", [x], f"bias_param {{ filler {_SMALL_FILLER} }}", may_be_in_place=True)

    def add_relu(self, x):
        if self.draw_boolean(0.25):
            settings = f"prelu_param {{ channel_shared: {self.draw_boolean(0.3)} filler {_SMALL_FILLER} }}"
            return self.add_layer("PReLU", [x], settings, may_be_in_place=True)
        slope = self.choose([0, 0, 0, 0.25])
        return self.add_layer("ReLU", [x], f"relu_param {{ negative_slope: {slope} }}", may_be_in_place=True)

    def add_activation(self, x):
        if self.draw_boolean(0.5):
            return self.add_layer("Clip", [x], "clip_param { min: 0 max: 0.7 }", may_be_in_place=True)
        return self.add_layer("Eltwise", [x, self.add_layer("Sigmoid", [x])], "eltwise_param { operation: PROD }")

    def add_eltwise(self, x):
        same_shape = [blob for blob in self.maps if blob[1:] == x[1:]]
        bottoms = [x, *(self.choose(same_shape) for _ in range(self.choose([1, 1, 2])))]
        weighted = "coeff: 0.37 " * (len(bottoms) - 1) + "coeff: -0.83"
        settings = self.choose(["", "", "", "", weighted, "operation: PROD", "operation: MAX"])
        in_place = x not in bottoms[1:] and self.draw_boolean(0.3)
        return self.add_layer("Eltwise", bottoms, f"eltwise_param {{ {settings} }}", may_be_in_place=in_place)

    def add_block(self, x):
        """Append a residual block, omitting each of its layers at random."""
        activations = [self.add_relu, self.add_relu, self.add_relu, self.add_activation]
        for part in (
            self.add_convolution,
            self.add_batch_norm,
            self.add_scale,
            self.add_eltwise,
            self.choose(activations),
        ):
            x = part(x) if self.draw_boolean(0.7) else x
        return x

    def add_downsample(self, x):
        """Append a block and two 1x1 convolutions with stride 2."""
        if x.level:
            return x
        x = self.add_block(x)
        sampling = "kernel_size: 1 stride: 2"
        settings = f"convolution_param {{ num_output: {self.widths[0]} {sampling} {_FILLERS} }}"
        parts = [self.add_layer("Convolution", [x], settings, self.widths[:1], x.level + 1) for _ in range(2)]
        return self.add_layer("Eltwise", parts)

    def add_concat(self, x):
        same_size = [blob for blob in self.maps if blob.level == x.level]
        parts = [
            self.add_block(x) if self.draw_boolean(0.5) else self.choose(same_size)
            for _ in range(self.choose([1, 2, 2, 3]))
        ]
        parts = [part for part in parts if part.level == parts[0].level]
        return self.add_layer("Concat", parts, channels=[sum(part.channels for part in parts)])

    def add_slice(self, x):
        if x.channels == 1:
            return self.add_layer("Slice", [x])
        point = int(self.random.integers(1, x.channels))
        return self.add_layer("Slice", [x], f"slice_param {{ slice_point: {point} }}", [point, x.channels - point])

    def add_pooling(self, x):
        settings = f"pooling_param {{ pool: {self.choose(['MAX', 'AVE'])} kernel_size: 3 pad: 1 }}"
        return self.add_layer("Pooling", [x], settings)

    def add_unfusable(self, x):
        layer_type, settings, may_be_in_place = self.choose(
            [
                ("Dropout", "", True),
                ("TanH", "", True),
                ("Python", f'python_param {{ module: "{__name__}" layer: "HalvingLayer" }}', False),
                ("Reshape", "reshape_param { shape { dim: 0 dim: 0 dim: 0 dim: -1 } }", False),
            ]
        )
        return self.add_layer(layer_type, [x], settings, may_be_in_place=may_be_in_place)

    def add_head(self, x):
        if self.draw_boolean(0.3):
            x = self.add_layer("Pooling", [x], "pooling_param { pool: AVE global_pooling: true }", level=_GLOBAL_LEVEL)
            x = self.add_layer("Flatten", [x]) if self.draw_boolean(0.5) else x
            x = self.add_layer("InnerProduct", [x], f"inner_product_param {{ num_output: 5 {_FILLERS} }}", [5])
            for part in self.add_scale, self.add_relu:
                x = part(x) if self.draw_boolean(0.5) else x
        self.add_layer("Reduction", [x], "loss_weight: 0.01 reduction_param { operation: SUMSQ }")


def create_random_net(random):
    """Return a definition with the input "data". Either the weights or the activations dominate its size."""
    widths, side = ([2, 4, 8], 12) if random.random() < 0.6 else ([8, 16, 18], 5)
    builder = _Builder(random, widths)
    x = FeatureMap("data", builder.choose([3, 8]), 0)
    builder.net.force_backward = builder.draw_boolean(0.5)
    builder.net.layer.add(name="data", type="Input", top=["data"]).input_param.shape.add(dim=[2, x.channels, side, 7])
    builder.maps.append(x)
    step_names = (
        3 * "block " + "convolution batch_norm scale bias relu eltwise downsample concat slice pooling unfusable"
    )
    for _ in range(random.integers(1, 7)):
        step_name = builder.choose(step_names.split())
        bottom = x if builder.draw_boolean(0.75) else builder.choose(builder.maps)
        x = getattr(builder, f"add_{step_name}")(bottom)
    for end in [blob for blob in builder.maps if blob not in builder.used]:
        if end == x or builder.draw_boolean(0.7):
            builder.add_head(end)
    return builder.net
