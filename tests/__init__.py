"""A real package, or a stray `tests` among the installed ones would win over this folder."""
