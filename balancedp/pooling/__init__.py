"""This package spreads a module over the devices, and keeps it usable there."""
