"""This package runs one step from top to bottom, and runs it again where that can help."""
