"""This package explains the wrapper to its user: `verify` and the reports."""
