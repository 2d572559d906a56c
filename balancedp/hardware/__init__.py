"""Devices, timers, memory and random state: one small interface for accelerators and the CPU."""
