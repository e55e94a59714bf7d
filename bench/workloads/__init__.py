"""The layers, small nets and datasets that the benchmarks run."""
