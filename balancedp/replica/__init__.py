"""This package takes a snapshot of the module, and builds replicas from it."""
