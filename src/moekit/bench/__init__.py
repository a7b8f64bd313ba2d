"""Speed, beside the limits of this machine."""
