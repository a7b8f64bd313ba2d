"""The exceptions that are meant for users."""


class MoekitError(ValueError):
    """Input that moekit cannot use. The message is one line: the cause, then the remedy."""


class PromptTooLong(MoekitError):
    pass


class SchemaError(MoekitError):
    """A schema that cannot be enforced, which may show only in the middle of an answer."""
