"""Prompts and examples, read from files and from seqio."""
