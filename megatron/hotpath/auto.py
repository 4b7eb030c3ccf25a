"""Importing this module installs hotpath, for a framework whose plugin hook takes a module."""

from megatron.hotpath import install

install()


def init(*_arguments: object) -> None:
    """Do nothing more. A hook that takes a function, as slime's does, can name this one."""
