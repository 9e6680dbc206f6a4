"""Converts a saved Engine state to settings that its model can't take, by learning a new model."""

import numpy as np

from conformal.archive import add_prefix, decode_from_array, encode_as_array, select_prefix
from conformal.arrays import State
from conformal.estimators.factory import get_feature_count, get_feature_names
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.settings import ModelSettings
from conformal.validation import InputValidator
from streamer.engine.engine import Engine
from streamer.engine.settings import EngineSettings
from streamer.engine.state.schema import EngineState, ObjectState, Stage
from streamer.errors import StateMismatchError


def convert_state(state: State, settings: EngineSettings) -> tuple[State, EngineSettings]:
    """Return a state that is compatible with `settings`, and the settings that `state` had.

    A new model keeps the ids, examples and pending objects, but its counters and alarms start anew.
    """
    saved = decode_from_array(state["engine"], EngineState)
    saved_settings = saved.settings
    try:
        Engine.from_state(state).check_settings(settings)
    except StateMismatchError:
        try:
            model = _relearn_examples(
                Model.from_state(select_prefix("model", state)), saved, settings
            )
        except ValueError as error:
            raise StateMismatchError(
                f"the checkpoint can't be converted: {error}. To learn from the input topics, "
                'start without --from-checkpoint, with kafka.predict_from = "latest"'
            ) from None
        saved.settings, saved.batch_evaluations = settings, []
        empty = Engine(settings, model.shard).get_state()
        state = {key: array for key, array in empty.items() if not key.startswith("model/")}
        state |= {"engine": encode_as_array(saved)} | add_prefix("model", model.get_state())
    return state, saved_settings


def _relearn_examples(old: Model, saved: EngineState, settings: EngineSettings) -> Model:
    """Return the new model, and update `saved` to its indices."""
    _check_convertible(old, settings.model)
    model, groups = Model(settings.model, old.shard), list(old.taxonomy.group_indices)
    model.fits.configure(is_deferred=False, allows_refits=True)
    validator, names = InputValidator(model, "the checkpoint"), old.settings.attributes
    for state in (*saved.objects, *(m.state for batch in saved.batches for m in batch.members)):
        values = state.attributes or () if state.group == NO_INDEX else groups[state.group][0]
        state.attributes = validator.select_attributes(dict(zip(names, values, strict=True)))
        state.group, state.prediction, state.batch_key = NO_INDEX, None, None

    examples = sorted(
        (s for s in saved.objects if s.stage == Stage.STORED), key=lambda s: s.example_id
    )
    labels = [old.taxonomy.labels[state.label] for state in examples]
    for label in set(labels):
        validator.check_label(label, "an example's label")
    if examples:
        _learn_examples(model, old, examples, labels, validator)
    model.skip_trials(old.trial_count - model.trial_count)
    for state in saved.objects:
        if state.label != NO_INDEX:
            state.label = model.taxonomy.label_indices.get(
                old.taxonomy.labels[state.label], NO_INDEX
            )
    return model


def _check_convertible(old: Model, settings: ModelSettings) -> None:
    if missing := set(settings.attributes) - set(old.settings.attributes):
        raise ValueError(f"it has no values of the attribute {min(missing)!r}")
    if not old.learned_count:
        raise ValueError("it has no examples")
    names, count = get_feature_names(settings), get_feature_count(settings)
    if count not in (None, old.feature_count) or (
        old.feature_names and names not in (None, old.feature_names)
    ):
        raise ValueError(f"its {old.feature_count} features aren't those of the new settings")


def _learn_examples(
    model: Model,
    old: Model,
    examples: list[ObjectState],
    labels: list[str],
    validator: InputValidator,
) -> None:
    rows = old.read_examples()
    validator.check_objects(rows, "example {}")
    attributes = [state.attributes or () for state in examples] if model.settings.attributes else []
    groups = model.register_objects(attributes, labels, np.array([s.trial_index for s in examples]))
    model.register_features(rows, old.feature_names)
    if old.outliers.is_empty:  # under semantics 1
        model.sample_examples(rows, np.array([state.trial_index for state in examples]))
    else:  # The samples hold raw rows, so they suit any model.
        model.outliers.load_state(old.outliers.get_state())
    indices = np.array([model.taxonomy.label_indices[label] for label in labels])
    _, evicted_ids = model.run(rows, groups, np.arange(len(rows)), indices, ranked=False)
    for example_id, (state, group) in enumerate(zip(examples, groups.tolist(), strict=True)):
        state.example_id, state.group, state.attributes = example_id, group, None
    for example_id in evicted_ids:
        examples[example_id].stage = Stage.EVICTED
