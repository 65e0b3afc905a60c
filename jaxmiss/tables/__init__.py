"""Files and frames to arrays."""
