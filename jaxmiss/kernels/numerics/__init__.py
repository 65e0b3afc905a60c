"""Small linear algebra, Gaussian conditioning, the optimiser, random draws and status codes."""
