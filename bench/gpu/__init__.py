"""This package runs the checks that only a real GPU can settle, and writes one report."""
