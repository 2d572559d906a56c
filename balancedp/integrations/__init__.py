"""This package has the adapters for training frameworks.

Each imports its framework only when it is imported itself.
"""
