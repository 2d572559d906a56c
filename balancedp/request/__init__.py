"""This package describes a call: the wrapper's options, the arguments and the caller's state."""
