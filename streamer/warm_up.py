"""Compiles every kernel into Numba's cache: `python -m streamer.warm_up`."""

from typing import get_args

import numpy as np

from conformal import Predictor
from conformal.arrays import Vectors
from conformal.limits import Limits
from conformal.settings import Method, ModelSettings
from conformal.training.metric import apply_metric
from streamer.engine import SEMANTICS
from streamer.engine.engine import Engine
from streamer.engine.events import ExampleArrived, LabelArrived, ObjectArrived
from streamer.engine.settings import EngineSettings

_SMALL_LIMITS = Limits(max_exact_search_size=60, landmark_count=6)
_SETTINGS: list[dict[str, object]] = [
    {"window": 2000, "measure": "nearest-neighbour"},
    {"distance": "tangent", "image_shape": (8, 8)},
]


def _compile_fit_kernels(objects: Vectors) -> None:
    """Reach the kernels of the approximate index, the metrics, the classifier and `aps`."""
    settings = ModelSettings(mode="inductive", distance="cosine", window=300)
    engine = Engine(EngineSettings(settings, semantics=SEMANTICS), limits=_SMALL_LIMITS)
    rows = enumerate(objects[:400])
    engine.step([ExampleArrived(str(i), 0, "", str(i % 2), row.tobytes()) for i, row in rows])
    knots = np.tile([0.0, 1.0], (objects.shape[1], 1))
    apply_metric({"knots": knots, "levels": knots}, objects)
    Predictor(measure="classifier").run_online(objects[:50], np.arange(50) % 2)
    Predictor(measure="classifier").run_online(objects[:100, :2], objects[:100, 0] > 0.5)
    Predictor(measure="aps", labels=["0", "1"]).run_online([[0.5, 0.5]], ["0"])


def compile_kernels() -> None:
    objects = np.random.default_rng(0).random((2100, 64), np.float32)
    _compile_fit_kernels(objects)
    for settings in _SETTINGS:
        model = Predictor(**settings)
        model.run_online(objects, np.arange(len(objects)) % 2)
        for method in get_args(Method):
            model.predict_batch(objects[:2], method)
    model.outlier_p_values(objects[:2])
    engine = Engine(EngineSettings(semantics=SEMANTICS))
    for id_ in "abc":
        engine.step([ObjectArrived(id_, 0, "", objects[0].tobytes()), LabelArrived(id_, 0, "", "")])
    engine.step([ObjectArrived(str(i), 0, "", objects[i].tobytes()) for i in range(16)])
    Engine.from_state(engine.get_state())


if __name__ == "__main__":
    compile_kernels()
