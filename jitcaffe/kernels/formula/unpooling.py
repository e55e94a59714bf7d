"""The addressing that both backends use for unpooling."""

from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula.inline import inline


@inline
def get_chosen_offset(unpooled: ImageView, image: int, channel: int, choice: float) -> int:
    return image * unpooled.batch_stride + int(choice) * unpooled.channels + channel
