"""BatchNorm across pieces: pooled running statistics, and synchronised batch statistics."""
