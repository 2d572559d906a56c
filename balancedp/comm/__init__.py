"""This package makes every copy between devices, and owns the only side streams."""
