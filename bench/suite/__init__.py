"""This package is the benchmark suite. Run it as `python bench/suite`."""
