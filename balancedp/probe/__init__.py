"""This package learns from a few samples what a module's results are, and what a sample costs."""
