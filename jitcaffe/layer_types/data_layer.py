"""Base class of the layers that read a sequence of records and can resume from a saved position."""

from collections.abc import Iterable

from jitcaffe import random_state, ranks
from jitcaffe.data.position import DataPosition, Shard
from jitcaffe.layer_types.layer import Layer, exactly
from jitcaffe.logs import logger
from jitcaffe.proto import caffe_pb2


class DataLayer(Layer):
    """A subclass calls `seek` in `setup`, implements `open_cursor`, and sets `_position` after each batch."""

    bottoms = exactly(0)

    ignored_fields: tuple[str, ...] = ()  # descriptions of the transform fields that are set but have no effect

    _position: DataPosition
    _shard = Shard(0, 1)

    def get_position(self) -> DataPosition:
        """Return the position of the next forward pass's batch, regardless of how many batches are prefetched."""
        self.reseed_if_forked()
        return self._position

    def seek(self, position: DataPosition) -> None:
        """Continue from a result of `get_position`, which may come from another process or rank."""
        self.open_cursor(position)
        self._position = position
        self._fork_count = random_state.unseeded_fork_count

    def open_cursor(self, position: DataPosition) -> None:
        raise NotImplementedError

    def assign_shard(self) -> None:
        self._shard = Shard(*ranks.get_shard(self.phase == caffe_pb2.TRAIN))

    def draw_seed(self) -> int:
        """Draw the shuffle seed. Ranks that share a sequence get the same seed, so they agree on its order."""
        local_seed = random_state.draw_seed()  # always drawn, so that the fillers do not depend on the rank count
        if self._shard.rank_count == 1:
            return local_seed
        return random_state.derive_shared_seed(format_layer_id(self.param))

    def reseed_if_forked(self) -> None:
        """Reseed in the forked child of an unseeded process, so that children shuffle and augment differently."""
        if self._fork_count != random_state.unseeded_fork_count and self._shard.rank_count == 1:
            self.seek(self._position._replace(seed=self.draw_seed()))

    def report_ignored_fields(self, descriptions: Iterable[str]) -> None:
        """Log a warning for each description. A solver also refuses to train the layer's net from scratch."""
        for description in descriptions:
            self.ignored_fields += (description,)
            logger.warning("Layer '%s' ignores %s", self.param.name, description)


def format_layer_id(param: caffe_pb2.LayerParameter) -> str:
    """Return a string that identifies a layer within its net. Names alone may be empty or repeated."""
    return f"{param.type} '{param.name}' (top '{param.top[0]}')"
