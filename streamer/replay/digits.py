"""The demo's data: 1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak, UCI, 1998)."""

import importlib.util
from pathlib import Path

from streamer.config.load import Config
from streamer.engine.events import RecordEvent
from streamer.errors import StreamerError
from streamer.files.columns import ColumnOptions
from streamer.files.read import FileOptions, FileSource

IMAGE_WIDTH = 8
MAX_PIXEL_VALUE = 16
# The papers' machine needs no fit, so the demo is quick, and the same with and without Kafka.
SETTINGS = (
    "model.measure=nearest-neighbour",
    "model.labels=[0,1,2,3,4,5,6,7,8,9]",
)


def load_digit_events(config: Config) -> list[RecordEvent]:
    """Return shuffled on-line events. Reads scikit-learn's file, to avoid its slow import."""
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise StreamerError("the demo loads its digits from scikit-learn, which isn't installed")
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    options = FileOptions(ColumnOptions(label="-1"), shuffle=config.model.seed)
    with FileSource([path], config, options) as files:
        return list(files.read_events())
