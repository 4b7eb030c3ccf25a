"""Expected failures: each reaches the user as one message and an exit code, with no traceback."""

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_CHECK_FAILED = 3  # a check that the user asked for did not hold


class HotpathError(Exception):
    """The request was valid, but could not be carried out."""

    exit_code = EXIT_FAILED


class UsageError(HotpathError):
    """The user gave a bad flag or bad input. The message says what to change."""

    exit_code = EXIT_USAGE
