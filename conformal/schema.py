"""The stored schema of a model. Fields are stored by position: append new ones, with defaults."""

from typing import NamedTuple

from conformal.settings import ModelSettings


class ModelScalars(NamedTuple):
    settings: ModelSettings  # stored by field name
    shard: int
    feature_count: int | None
    feature_names: tuple[str, ...] | None
    learned_count: int
    trial_count: int
    residues: list[int]
