from typing import Literal

from msgspec import Struct

# A problem would stop the service or invalidate its results. A warning doesn't fail the check.
Level = Literal["ok", "warning", "problem"]


class Finding(Struct, frozen=True):
    level: Level
    subject: str
    message: str
