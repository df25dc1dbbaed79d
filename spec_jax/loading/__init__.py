"""From the arguments of `load` to models, a drafter and a verifier."""
