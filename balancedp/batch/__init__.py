"""Splitting a call's arguments, and joining the pieces' results."""
