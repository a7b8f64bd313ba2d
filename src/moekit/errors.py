"""The one exception that is meant for users."""


class MoekitError(ValueError):
    """Input that moekit cannot use. The message is one line: the cause, then the remedy."""
