"""Sources of guesses, one to a file, and the chain that makes a drafter of any of them."""
