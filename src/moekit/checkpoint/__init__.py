"""From files to a model: where they are, what they describe, and their tensors."""
