"""The differentiable operations for training, with explicit backward passes for the costly ones."""
