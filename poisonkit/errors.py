"""The exceptions whose message is shown to the user without a traceback."""


class PoisonkitError(Exception):
    """The operation cannot be completed. The message names the cause and the remedy, in one or two lines."""


class NoChangeError(PoisonkitError):
    """An attack would change no value."""
