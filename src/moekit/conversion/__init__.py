"""Converts a checkpoint: quantising, merging LoRA, upcycling, pruning, or changing its format."""
