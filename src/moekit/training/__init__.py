"""Pre-training, supervised tuning and preference tuning."""
