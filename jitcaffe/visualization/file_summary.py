"""Summaries of weight files and databases."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np

from jitcaffe.data.backends import BACKENDS
from jitcaffe.data.database import Database
from jitcaffe.data.datums import DatumReader
from jitcaffe.formats import read_weights
from jitcaffe.tables import Table, escape_control_characters, format_metric, format_shape

_MAX_LISTED_ITEMS = 20


def describe_weights(path: str) -> str:
    layers = {name: [blob.data for blob in blobs if blob] for name, blobs in read_weights(path) if any(blobs)}
    rows = [
        [name, ", ".join(format_shape(x.shape) for x in arrays), *_format_statistics(arrays)]
        for name, arrays in layers.items()
    ]
    headings = "Layer", "Shapes", "Parameters", "Least", "Greatest"
    all_arrays = [x for arrays in layers.values() for x in arrays]
    count = sum(x.size for x in all_arrays)
    size = format_metric(sum(x.nbytes for x in all_arrays), "B")
    lines = [Table(headings, rows, headings[2:]).text(), "", f"{len(rows)} layers, {count:,} parameters ({size})"]
    if non_finite_layers := [name for name, arrays in layers.items() if not all(np.isfinite(x).all() for x in arrays)]:
        lines.append(escape_control_characters(f"NaN or infinity in: {', '.join(non_finite_layers)}"))
    return "\n".join(lines)


def _format_statistics(arrays: list[np.ndarray]) -> list[str]:
    extremes = np.array([(x.min(), x.max()) for x in arrays if x.size] or [(0, 0)])
    return [f"{sum(x.size for x in arrays):,}", f"{extremes.min():.3g}", f"{extremes.max():.3g}"]


def describe_database(path: str, max_records: int) -> str:
    """Shapes, values and labels are those of the first `max_records` records."""
    backend = next((name for name, store in BACKENDS.items() if (Path(path) / store.marker_file).exists()), "lmdb")
    database = Database(path, backend)
    reader = DatumReader(database)
    shapes = Counter[str]()
    labels = Counter[int]()
    extremes = []
    for record in itertools.islice(database, max_records):
        (image,), (label,) = reader.read([record])
        shapes[format_shape(image.shape)] += 1
        labels[label] += 1
        extremes += [image.min(), image.max()]
    count = sum(1 for _ in database) if database.count is None else database.count
    if reader.is_encoded:
        value_type = "encoded images"
    else:
        value_type = "bytes" if reader.first_image.dtype == np.uint8 else "floats"
    lines = [f"{database.name}: {count:,} records", f"First key: {reader.first[0].decode(errors='backslashreplace')}"]
    if count > max_records:
        lines.append(f"Among the first {max_records:,} records:")
    lines += [
        f"Values: {value_type}, from {np.min(extremes):g} to {np.max(extremes):g}",
        f"Shapes: {_format_counts(shapes.most_common())}",
        f"Labels: {len(labels)}, from {min(labels)} to {max(labels)}: {_format_counts(sorted(labels.items()))}",
    ]
    return "\n".join(map(escape_control_characters, lines))


def _format_counts(pairs: list) -> str:
    items = [f"{item} ({count:,})" for item, count in pairs[:_MAX_LISTED_ITEMS]]
    if len(pairs) > _MAX_LISTED_ITEMS:
        items.append("...")
    return ", ".join(items)
