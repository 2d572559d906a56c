"""This package decides each step's sizes and strategy, from memory budgets and timings."""
