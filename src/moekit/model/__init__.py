"""The model definition, which every family and every backend shares."""
