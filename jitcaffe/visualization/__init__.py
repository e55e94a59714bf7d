"""Text and images for the commands `inspect`, `draw`, `plot` and `predict`."""
