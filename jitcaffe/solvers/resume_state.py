"""What later iterations depend on besides weights and history: data positions, random and recurrent state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitcaffe import random_state
from jitcaffe.data.position import DataPosition
from jitcaffe.errors import add_error_context
from jitcaffe.layer_types.data_layer import DataLayer, format_layer_id
from jitcaffe.layer_types.recurrent import Recurrent
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph
from jitcaffe.random_state import GeneratorState


class NetState(NamedTuple):
    """Both dictionaries are keyed by `format_layer_id`."""

    positions: dict[str, DataPosition]
    hidden_states: dict[str, list[np.ndarray]]


class RankState(NamedTuple):
    generator: GeneratorState
    nets: list[NetState]  # the training net, then the test nets


class NetStateTracker:
    """Captures and restores the state of one net's data layers and recurrent layers."""

    def __init__(self, net: Net) -> None:
        self._source = get_graph(net).source
        self._data_layers = {
            format_layer_id(layer.param): layer for layer in net.layers if isinstance(layer, DataLayer)
        }
        self._recurrent_layers = {
            format_layer_id(layer.param): layer
            for layer in net.layers
            if isinstance(layer, Recurrent) and layer.carried_states
        }

    def capture_state(self) -> NetState:
        positions = {layer_id: layer.get_position() for layer_id, layer in self._data_layers.items()}
        hidden_states = {
            layer_id: [blob.read().copy() for blob in layer.carried_states.values()]
            for layer_id, layer in self._recurrent_layers.items()
        }
        return NetState(positions, hidden_states)

    def restore_state(self, state: NetState) -> None:
        # Data layers may read parallel sources, such as images and labels, so either all of them seek or none does.
        if unknown_ids := [layer_id for layer_id in self._data_layers if layer_id not in state.positions]:
            message = "%s: the snapshot has no position for layer %s, so no data layer of this net is restored"
            logger.warning(message, self._source, unknown_ids[0])
            return
        for layer_id, data_layer in self._data_layers.items():
            with add_error_context(f"{self._source}: layer {layer_id}"):
                data_layer.seek(state.positions[layer_id])
        for layer_id, layer in self._recurrent_layers.items():
            for blob, values in zip(layer.carried_states.values(), state.hidden_states.get(layer_id, ()), strict=False):
                if blob.shape == values.shape:  # the number of streams may have changed
                    blob.write(values)


class RankStateTracker:
    """Captures and restores the state of one rank's nets, with that of the process's random generator."""

    def __init__(self, nets: Sequence[Net], rank: int) -> None:
        self._net_trackers = list(map(NetStateTracker, nets))
        self._rank = rank

    def capture_state(self) -> RankState:
        nets = [tracker.capture_state() for tracker in self._net_trackers]
        return RankState(random_state.get_generator_state(), nets)

    def restore_state(self, states_by_rank: Mapping[int, RankState]) -> None:
        """A rank without a state of its own takes another rank's data positions, which are valid for all ranks."""
        if self._rank in states_by_rank:
            generator, nets = states_by_rank[self._rank]
            jump_count = 0
        else:
            generator, other_nets = states_by_rank[min(states_by_rank)]
            nets = [NetState(net.positions, {}) for net in other_nets]
            jump_count = self._rank + 1
        for tracker, net in zip(self._net_trackers, nets, strict=False):
            tracker.restore_state(net)
        random_state.set_generator_state(generator, jump_count)
