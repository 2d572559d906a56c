"""One process for each device, on torch.distributed."""
