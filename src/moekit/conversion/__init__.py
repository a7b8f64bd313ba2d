"""One checkpoint from another: quantised, merged, in another layout, or with other experts."""
