"""The benchmark suite. Run it as `python bench/suite`."""
