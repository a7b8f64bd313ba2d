"""The few operations that the model calls, and the back ends that provide them."""
