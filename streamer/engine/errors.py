"""The error that turns a record into a dead letter."""


class RecordRejectedError(Exception):
    """`reason` is one of REJECTION_REASONS."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message
