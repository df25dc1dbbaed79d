"""The errors that spec_jax raises on purpose."""


class InputError(ValueError):
    """Something the caller got wrong. The message names the cause and the remedy."""


class DecodingError(RuntimeError):
    """The target gave no distribution to decode from."""


class TrainingError(RuntimeError):
    """A run's loss stopped being a number."""
