"""The exit statuses of all commands."""

FINE = 0
FINDING = 1  # a rejection or a finding
BAD_INPUT = 2
CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended
