"""Continuous batching: many requests share each step of one model."""
