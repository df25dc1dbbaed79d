"""Text in, text out: tokenizers, prompt files, and the Decoder that `load` returns."""
