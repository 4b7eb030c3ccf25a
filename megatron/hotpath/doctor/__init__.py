"""`hotpath doctor`. Whatever might be broken is imported in a child process, never here."""
