"""Each verb's result as a document."""
