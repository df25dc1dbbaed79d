"""From files of weights to models."""
