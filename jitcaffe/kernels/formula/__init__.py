"""Arithmetic that is written once, and that each backend compiles in its own way."""
