"""Runs a kernel over many inputs on every core."""
