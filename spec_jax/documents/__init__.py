"""Takes a document apart into sentences, and puts it together again. No model is needed here."""
