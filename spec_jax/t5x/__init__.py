"""For T5X users: the plug-in, seqio tasks and inference runs. TensorFlow loads only if used."""
