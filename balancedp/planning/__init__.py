"""How many samples each device gets. Pure NumPy: nothing here imports torch."""
