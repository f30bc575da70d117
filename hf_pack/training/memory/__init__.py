"""What fits on the device, by counting and by trying."""
