"""This package has the parts of `BalancedTrainer`."""
