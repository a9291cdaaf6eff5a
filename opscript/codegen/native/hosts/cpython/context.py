"""The list that is a builtin's `self`.

It holds where to send calls that do not fit, where to send those that fail before anything has happened, a tuple with
a default for each parameter, and then constants.
"""

ON_MISMATCH, ON_FAILURE, DEFAULTS = 0, 1, 2
