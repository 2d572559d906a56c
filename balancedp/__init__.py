"""Data-parallel training on unequal devices."""
