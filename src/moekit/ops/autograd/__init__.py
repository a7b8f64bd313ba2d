"""The operations for training: eager and differentiable, with the costly gradients written out."""
