"""Dataset loading: file formats, splits, column mapping and the usual tuning formats."""
