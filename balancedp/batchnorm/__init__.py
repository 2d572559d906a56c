"""This package pools BatchNorm's running statistics across pieces, and syncs batch statistics."""
