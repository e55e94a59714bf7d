"""Refuses to train from scratch with transform fields that have no effect.

Existing weights were trained with those fields ignored, so with such weights they stay ignored.
"""

import hashlib
from collections.abc import Iterator, Sequence

from jitcaffe.errors import DefinitionError
from jitcaffe.layer_types import is_built_in
from jitcaffe.layer_types.data_layer import DataLayer
from jitcaffe.layer_types.ignored_fields import find_unsupported_transform_fields
from jitcaffe.net import Net, get_graph


class IgnoredFieldCheck:
    def __init__(self, net: Net, test_nets: Sequence[Net]) -> None:
        self._net = net
        self._messages = [
            message for solver_net in (net, *test_nets) for message in _describe_ignored_fields(solver_net)
        ]
        has_weights = get_graph(net).loaded_parameters or any(node.has_inline_weights for node in get_graph(net).nodes)
        self._initial_digest = _hash_weights(net) if self._messages and not has_weights else None

    def raise_if_untrained(self) -> None:
        """Weights count as existing if they came from a file or the definition, or were assigned or shared later."""
        if self._initial_digest is None or get_graph(self._net).loaded_parameters:
            return
        if _hash_weights(self._net) == self._initial_digest:
            advice = "To train from scratch, move or remove each field named here"
            raise DefinitionError(". ".join([*dict.fromkeys(self._messages), advice]))


def _describe_ignored_fields(net: Net) -> Iterator[str]:
    for node in get_graph(net).nodes:
        if isinstance(node.layer, DataLayer):
            descriptions = node.layer.ignored_fields
        elif is_built_in(type(node.layer)):
            descriptions = tuple(find_unsupported_transform_fields(node.param))
        else:
            continue  # a user's layer may read any field
        for description in descriptions:
            yield f"{node.label} ignores {description}"


def _hash_weights(net: Net) -> bytes:
    """BatchNorm's statistics are left out, because a forward pass changes them."""
    digest = hashlib.sha256()
    for learnable in get_graph(net).learnables:
        if not type(learnable.node.layer).keeps_statistics:
            digest.update(learnable.blob.read().tobytes())
    return digest.digest()
