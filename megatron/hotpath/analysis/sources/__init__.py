"""Readers of users' files, one package for each kind."""
