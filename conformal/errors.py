"""The error for input that a model can't accept."""


class InvalidInputError(ValueError):
    """`reason` is a stable code for the cause, such as "wrong_dimension"."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return self.message
