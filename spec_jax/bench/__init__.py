"""Measures speculative against plain decoding."""
