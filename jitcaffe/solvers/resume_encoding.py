"""Converts the ranks' states to and from the `ResumeState` message that a solver state holds."""

from collections.abc import Mapping

from google.protobuf.message import DecodeError

from jitcaffe.data.position import DataPosition
from jitcaffe.errors import DataError
from jitcaffe.formats import blob_from_proto, blob_to_proto
from jitcaffe.proto.caffe_pb2 import NetResumeState, RandomGeneratorState, ResumeState
from jitcaffe.random_state import GeneratorState
from jitcaffe.solvers.resume_state import NetState, RankState

_PCG64_WORD_BYTES = 16


def encode_resume_state(states_by_rank: Mapping[int, RankState], timestamp_ns: int) -> bytes:
    message = ResumeState(timestamp_ns=timestamp_ns)
    for rank, state in states_by_rank.items():
        generator = _encode_generator(state.generator)
        message.rank_state.add(rank=rank, generator=generator, net=map(_encode_net, state.nets))
    return message.SerializeToString()


def decode_rank_states(encoded: bytes) -> dict[int, RankState]:
    return {
        state.rank: RankState(_decode_generator(state.generator), list(map(_decode_net, state.net)))
        for state in _parse_message(encoded).rank_state
    }


def decode_timestamp(encoded: bytes) -> int:
    """In nanoseconds since the Unix epoch, or 0 if `encoded` is empty."""
    return _parse_message(encoded).timestamp_ns


def _parse_message(encoded: bytes) -> ResumeState:
    try:
        return ResumeState.FromString(encoded)
    except DecodeError as error:
        raise DataError("resume_state is not a valid ResumeState message") from error


def _encode_generator(state: GeneratorState) -> RandomGeneratorState:
    return RandomGeneratorState(
        state=state["state"]["state"].to_bytes(_PCG64_WORD_BYTES, "little"),
        increment=state["state"]["inc"].to_bytes(_PCG64_WORD_BYTES, "little"),
        buffered_value=state["uinteger"] if state["has_uint32"] else None,
    )


def _decode_generator(message: RandomGeneratorState) -> GeneratorState:
    sizes = len(message.state), len(message.increment)
    if set(sizes) != {_PCG64_WORD_BYTES}:
        raise DataError(f"the generator's state and increment must have {_PCG64_WORD_BYTES} bytes each, got {sizes}")
    return {
        "bit_generator": "PCG64",
        "state": {"state": int.from_bytes(message.state, "little"), "inc": int.from_bytes(message.increment, "little")},
        "has_uint32": int(message.HasField("buffered_value")),
        "uinteger": message.buffered_value,
    }


def _encode_net(state: NetState) -> NetResumeState:
    message = NetResumeState()
    for layer_id, position in state.positions.items():
        message.data_layer.add(layer_id=layer_id, **position._asdict())
    for layer_id, arrays in state.hidden_states.items():
        message.recurrent_layer.add(layer_id=layer_id, hidden_state=map(blob_to_proto, arrays))
    return message


def _decode_net(message: NetResumeState) -> NetState:
    positions = {
        layer.layer_id: DataPosition(*(getattr(layer, field) for field in DataPosition._fields))
        for layer in message.data_layer
    }
    hidden_states = {
        layer.layer_id: [blob_from_proto(blob).data for blob in layer.hidden_state] for layer in message.recurrent_layer
    }
    return NetState(positions, hidden_states)
