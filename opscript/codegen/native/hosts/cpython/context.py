"""The list that is a builtin's `self`.

It holds where to send calls that do not fit, where to send those that fail before anything has happened, a tuple with
a default for each parameter, a dict whose keys tell which assumptions calls have broken, and then constants.
"""

ON_MISMATCH, ON_FAILURE, DEFAULTS, BROKEN_ASSUMPTIONS = range(4)
