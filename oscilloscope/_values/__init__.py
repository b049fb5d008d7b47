"""What can be recorded, and how it gets from the device to the host."""
