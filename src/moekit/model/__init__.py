"""The mathematics, once, for every family and back end."""
