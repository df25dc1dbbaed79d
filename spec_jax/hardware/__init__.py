"""How arithmetic is done: the only code that asks what machine it runs on."""
