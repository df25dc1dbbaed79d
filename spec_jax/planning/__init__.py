"""Estimates for a TPU that is not here. Nothing in this package is a measurement."""
