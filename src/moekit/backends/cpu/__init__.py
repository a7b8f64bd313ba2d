"""The CPU back end for `q8` and `q4`: a step is recorded once, then replayed by threads."""
