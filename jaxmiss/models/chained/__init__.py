"""``jm.mice``: from a frame and options to the chained-equations kernel, and back."""
