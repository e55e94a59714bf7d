"""The images of an ImageData layer."""

from collections.abc import Sequence

import numpy as np

from jitcaffe.data.image_codec import read_image, to_channels_first
from jitcaffe.data.position import DataPosition, RandomStream, Shard
from jitcaffe.proto.caffe_pb2 import ImageDataParameter

Entry = tuple[str, int]  # path and label


class ImageListCursor:
    """The entries of a list, from any position on. Every epoch has each entry once, over all ranks."""

    def __init__(self, entries: Sequence[Entry], shuffle: bool, position: DataPosition, shard: Shard) -> None:
        self.position = position
        self._entries = entries
        self._shuffle = shuffle
        self._shard = shard
        self._epoch = -1
        self._order: Sequence[int] | np.ndarray = range(len(entries))

    def take(self, count: int) -> list[Entry]:
        entries = [self.peek_entry(index) for index in range(count)]
        self.position = self.position.advance(count * self._shard.rank_count)
        return entries

    def peek_entry(self, index: int) -> Entry:
        """The entry that this rank takes after `index` others."""
        entry_count = len(self._entries)
        record_index = self.position.record_index + self._shard.rank + index * self._shard.rank_count
        epoch = record_index // entry_count
        if self._shuffle and epoch != self._epoch:
            self._order = self.position.create_generator(RandomStream.RECORD_ORDER, epoch).permutation(entry_count)
            self._epoch = epoch
        return self._entries[self._order[(record_index + self.position.offset) % entry_count]]


class ImageReader:
    """Reads the image files that entries name. `first` is the entry whose image gives the initial shape."""

    is_encoded = True

    def __init__(self, param: ImageDataParameter, first: Entry) -> None:
        self._root_directory = param.root_folder
        self._read_options = param.is_color, param.new_height, param.new_width
        self.first = first
        self.first_image = self.read([first])[0][0]

    def read(self, entries: Sequence[Entry]) -> tuple[list[np.ndarray], list[int]]:
        images = [
            to_channels_first(read_image(self._root_directory + path, *self._read_options)) for path, _ in entries
        ]
        return images, [label for _, label in entries]

    def describe(self, entry: Entry) -> str:
        return f"image {self._root_directory}{entry[0]}"
