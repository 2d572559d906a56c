"""This package gives accelerators and the CPU one small interface.

It covers devices, timers, memory and random state.
"""
