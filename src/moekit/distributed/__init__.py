"""Many devices: the ranks, the tokens that pass between them, and which weights each holds."""
