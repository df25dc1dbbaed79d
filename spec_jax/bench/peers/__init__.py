"""Other decoders, set up for greedy decoding of one prompt at a time from the same weights."""
