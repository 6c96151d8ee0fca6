"""What leaves rewritten code without the user's handlers having a say."""

from xpcompile._core.util.errors import Failure


class Refusal(BaseException):
    """Python's meaning cannot be kept. No ``except Exception`` of the user's may catch this."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Escape(BaseException):
    """Takes an exception from a traced block past the user's handlers. Only some calls raise it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Bail(BaseException):
    """This way leads to a ``raise`` or a warning. A call that takes it is left to plain Python."""
