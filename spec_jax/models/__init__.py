"""Flax Linen models that follow `core.protocols.Model`."""
