"""What users call: encode a frame, run a kernel, label the result."""
