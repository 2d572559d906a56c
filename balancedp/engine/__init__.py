"""Runs one call on several devices."""
