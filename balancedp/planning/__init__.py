"""This package decides how many samples each device gets. It uses NumPy, and never torch."""
