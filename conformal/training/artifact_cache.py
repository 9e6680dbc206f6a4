from collections.abc import Callable

from conformal.arrays import State


class FittedArtifactCache:
    """Fitted artifacts by name. A supplied one is used as it is, and never fitted again."""

    def __init__(self) -> None:
        self.supplied: dict[str, State] = {}
        self.fitted: dict[str, State] | None = None  # collected only for a caller that stores them

    def get_or_fit(self, name: str, fit: Callable[[], State]) -> State:
        if name in self.supplied:
            return self.supplied.pop(name)
        state = fit()
        if self.fitted is not None:
            self.fitted[name] = state
        return state
