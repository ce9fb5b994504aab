"""Errors that are shown to people as one line, without a traceback."""


class InputError(Exception):
    """Something a person supplied is wrong. The message says where, and how to fix it."""


class LimitError(InputError):
    """The input is past one of the limits in `webhook.limits`."""


class BusyError(LimitError):
    """There is no room for this request now. It may be sent again."""


class ReportedBug(Exception):
    """A failure in another of our processes. Its arguments are its type and its trace."""
