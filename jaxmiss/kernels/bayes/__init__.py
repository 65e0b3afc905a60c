"""Bayesian regression with heavy-tailed errors: the EH distribution, the Gibbs sampler and its blocks."""
