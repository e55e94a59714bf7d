"""Databases, Datums, image lists, the transformer and prefetching."""
