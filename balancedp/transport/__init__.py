"""Every copy between devices."""
