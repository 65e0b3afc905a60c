"""Each kind of data that a study can generate, with the methods that apply only to it."""
