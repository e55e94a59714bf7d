"""The error for a blob or layer name that a net does not have."""

from collections.abc import Iterable
from typing import Literal

from jitcaffe.errors import DefinitionError, format_suggestion


def create_lookup_error(
    source: str, category: Literal["blob", "layer"], name: str, known_names: Iterable[str]
) -> DefinitionError:
    """The message names the net by `source`, and suggests the closest of `known_names`."""
    return DefinitionError(f"{source}: there is no {category} '{name}'{format_suggestion(str(name), known_names)}")
