"""Regenerate the table of layer types in layers.md from the registry: python docs/list_layers.py"""

import re
from pathlib import Path

from jitcaffe.layer_types import is_built_in, layer_type_list
from jitcaffe.layer_types.layer import Layer
from jitcaffe.layer_types.registry import LayerFactory, get_factory

PAGE_PATH = Path(__file__).with_name("layers.md")
TABLE_HEADER = "| Type | Bottoms | Tops | What it does |\n|---|---|---|---|\n"


def _format_blob_count(count: object) -> str:
    is_unconstrained = count == Layer.bottoms
    return "any" if is_unconstrained else str(count)


def _format_row(name: str, factory: LayerFactory) -> str:
    if not factory.__doc__:
        raise ValueError(f"the layer type {name} has no docstring")
    layer_class = factory if isinstance(factory, type) else Layer
    bottoms = _format_blob_count(layer_class.bottoms)
    tops = "one per bottom" if layer_class.has_top_per_bottom else _format_blob_count(layer_class.tops)
    summary = factory.__doc__.splitlines()[0].replace("|", r"\|")
    return f"| `{name}` | {bottoms} | {tops} | {summary} |\n"


def regenerate_table(page: str) -> str:
    """Return the Markdown text `page` with its layer table regenerated."""
    built_in_names = [name for name in layer_type_list() if is_built_in(get_factory(name))]
    table = TABLE_HEADER + "".join(_format_row(name, get_factory(name)) for name in built_in_names)
    return re.sub(r"^\| Type \|.*\n(\|.*\n)*", lambda _: table, page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE_PATH.write_text(regenerate_table(PAGE_PATH.read_text()))
