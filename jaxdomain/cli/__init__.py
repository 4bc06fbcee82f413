"""The command line: it parses flags, calls a workflow and prints."""

from jaxdomain.cli.main import main

__all__ = ["main"]
