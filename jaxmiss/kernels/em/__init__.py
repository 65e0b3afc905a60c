"""The EM driver and the models that run on it."""
