"""This package holds what the benchmarks share: cards, workloads and the racing loop."""
