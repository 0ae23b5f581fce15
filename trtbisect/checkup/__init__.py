"""What a machine has installed, and whether it works."""
