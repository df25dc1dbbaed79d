"""Speculative decoding on arrays. Algorithm 1 of the paper is `loop.decode_round`."""
