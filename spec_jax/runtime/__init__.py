"""Rows of ids on the device: admitted, decoded and freed. Nothing here knows of text."""
