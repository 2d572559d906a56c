"""This package runs one process for each device, on torch.distributed."""
