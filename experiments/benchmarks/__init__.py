"""The rows of benchmark.py. Each takes a scratch folder and whether to run the peer, and returns its figures."""
