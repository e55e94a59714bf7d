"""Compiles the ops that layers declare into a flat list of kernel calls: graph passes, layouts and buffers."""
