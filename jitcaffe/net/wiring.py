"""The connections in a net definition: include and exclude rules, Split insertion and dependency search."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.proto.caffe_pb2 import LayerParameter, NetParameter, NetState, NetStateRule

_Top = tuple[int, int]  # the index of a layer, and of one of its tops


class Dependencies(NamedTuple):
    layer_indices: list[int]  # ascending
    input_names: list[str]  # the tops at which `is_input` ended the search


def _matches_rule(state: NetState, rule: NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _is_included(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        raise DefinitionError(f"layer '{layer.name}' has both include and exclude rules; it may have only one kind")
    if layer.include:
        return any(_matches_rule(state, rule) for rule in layer.include)
    return not any(_matches_rule(state, rule) for rule in layer.exclude)


def select_included_layers(net: NetParameter) -> list[LayerParameter]:
    return [layer for layer in net.layer if _is_included(layer, net.state)]


def describe_missing_bottom(name: str, known_names: Iterable[str]) -> str:
    return f"no earlier layer makes its bottom '{name}'{format_suggestion(name, known_names)}"


def find_dependencies(
    connections: Sequence[tuple[Sequence[str], Sequence[str]]],
    outputs: Iterable[str],
    is_input: Callable[[int, list[str]], bool] = lambda index, required_tops: False,
) -> Dependencies:
    """Find the layers on which the blobs `outputs` depend. `connections` has each layer's bottom and top names.

    A layer for which `is_input(index, required_tops)` holds is omitted, and those tops become inputs.
    """
    required_names = set(outputs)
    layer_indices: list[int] = []
    input_names: list[str] = []
    for index, (bottoms, tops) in reversed(list(enumerate(connections))):
        required_tops = [name for name in tops if name in required_names]
        if not required_tops:
            continue
        if is_input(index, required_tops):
            input_names[:0] = required_tops
            required_names.difference_update(required_tops)
        else:
            layer_indices.append(index)
            required_names.update(bottoms)
    return Dependencies(layer_indices[::-1], input_names)


def _find_producers(layers: list[LayerParameter]) -> Iterator[list[_Top]]:
    """For each layer, the tops that produce its bottoms."""
    latest_producers: dict[str, _Top] = {}
    for index, layer in enumerate(layers):
        for name in layer.bottom:
            if name not in latest_producers:
                cause = describe_missing_bottom(name, latest_producers)
                raise DefinitionError(f"layer '{layer.name}' ({layer.type}): {cause}")
        yield [latest_producers[name] for name in layer.bottom]
        latest_producers.update({name: (index, position) for position, name in enumerate(layer.top)})


def wire_layers(net: NetParameter) -> Iterator[LayerParameter]:
    """The layers for the net's state, with a Split after each top that has several uses. A loss weight is a use."""
    layers = select_included_layers(net)
    producers = list(_find_producers(layers))
    use_counts = Counter(top for layer_producers in producers for top in layer_producers)
    branches: dict[_Top, Iterator[str]] = {}
    for index, (original, bottoms) in enumerate(zip(layers, producers, strict=True)):
        layer = LayerParameter()
        layer.CopyFrom(original)
        layer.bottom[:] = [next(branches[top]) if top in branches else layer.bottom[i] for i, top in enumerate(bottoms)]
        splits = []
        for position, name in enumerate(layer.top):
            weight = layer.loss_weight[position] if position < len(layer.loss_weight) else 0
            if (count := use_counts[index, position] + bool(weight)) > 1:
                split_name = f"{name}_{layer.name}_{position}_split"
                tops = [f"{split_name}_{branch}" for branch in range(count)]
                splits.append(LayerParameter(name=split_name, type="Split", bottom=[name], top=tops))
                branches[index, position] = iter(tops[bool(weight) :])
                if weight:
                    splits[-1].loss_weight[:] = [weight] + [0] * (count - 1)
                    layer.loss_weight[position] = 0
        if any(split.loss_weight for split in splits) and not any(layer.loss_weight):
            layer.ClearField("loss_weight")  # as in Caffe, where a loss layer then gets its default weight too
        yield layer
        yield from splits
