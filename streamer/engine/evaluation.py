"""Evaluates regions against the labels that arrive, for objects and for whole batches."""

from collections.abc import Iterable

import numpy as np

from conformal.arrays import Ints
from conformal.batch.regions import classify_outcome, compute_product_region
from conformal.kernels.tables import NO_INDEX
from conformal.model import Model
from conformal.p_values import EXAMPLE_MONITOR_STREAM, Ranks
from streamer.engine.label_records import read_label_records
from streamer.engine.operations import REPRESENTATIVE, PendingExample, PredictionRequest
from streamer.engine.outputs import BatchTrial, Outcome, Prediction, Trials
from streamer.engine.state.object_store import ObjectStateStore
from streamer.engine.state.schema import (
    NOT_EVALUATED,
    SINGLE_OBJECT,
    BatchEvaluation,
    ObjectState,
    PredictionSnapshot,
)
from streamer.engine.step_output import StepOutput


class Evaluator:
    def __init__(
        self,
        model: Model,
        store: ObjectStateStore,
        output: StepOutput,
        batches: Iterable[tuple[int, BatchEvaluation]],
    ) -> None:
        self.batches = dict(batches)  # by the first member's trial index
        self._labelling_bytes = sum(len(each.labellings or b"") for each in self.batches.values())
        self._model, self._store, self._output = model, store, output

    def expect_labels(
        self,
        requests: list[PredictionRequest],
        predictions: list[Prediction],
        snapshots: list[PredictionSnapshot],
    ) -> None:
        """Keep what the evaluation of these predictions will need."""
        states, keys = [], []
        for request, prediction in zip(requests, predictions, strict=True):
            members = request.batch.members
            key = SINGLE_OBJECT if len(members) == 1 else self._open_batch(request, prediction)
            for member in members:
                states.append(member.state)
                keys.append(key)
        self._store.attach_predictions(zip(states, snapshots, keys, strict=True))

    def keep_labellings(self, member: ObjectState, labellings: Ints, max_bytes: int) -> None:
        """A batch whose labellings would exceed `max_bytes` in all is not evaluated."""
        if member.batch_key in self.batches:
            data = self.batches[member.batch_key].labellings = labellings.astype("<u2").tobytes()
            self._labelling_bytes += len(data)
            if self._labelling_bytes > max_bytes:
                self.discard_batches([member])

    def discard_batches(self, members: Iterable[ObjectState]) -> None:
        for member in members:
            if member.batch_key in self.batches:
                self._labelling_bytes -= len(self.batches.pop(member.batch_key).labellings or b"")

    def evaluate_labels(self, examples: list[PendingExample], ranks: Ranks) -> None:
        """`ranks` has a row for each operation."""
        ranks = ranks.select_rows(np.array([example.operation for example in examples]))
        self._output.example_trials.append(self._evaluate_examples(examples, ranks))
        if predicted := [each for each in examples if each.state.prediction is not None]:
            self._output.prediction_trials.append(self._evaluate_predictions(predicted))
            self._store.detach_predictions([example.state for example in predicted])

    def _evaluate_examples(self, examples: list[PendingExample], ranks: Ranks) -> Trials:
        """Evaluate each example against the region that it would have got just before learning."""
        groups, labels, examples_seen, times_ms, _ = _stack_columns(examples)
        model, taxonomy, ones = self._model, self._model.taxonomy, np.ones_like(labels)
        types, truth = taxonomy.type_table[groups, labels], (np.arange(len(labels)), labels)
        active = taxonomy.stack_label_masks([example.active_labels for example in examples])
        example_ids = examples[0].state.example_id + np.arange(len(examples))
        monitor_tau = model.draw_tau(example_ids, EXAMPLE_MONITOR_STREAM)
        tau = monitor_tau if model.settings.smoothed else np.ones(len(labels))
        region = compute_product_region(model, ranks, groups, tau, ones, active)
        true_ranks = Ranks._make(each[truth][:, None] for each in ranks)
        return Trials(
            types=types,
            labels=labels,
            errors=~region.members[truth],
            region_sizes=region.members.sum(axis=1),
            levels=taxonomy.levels[types],
            bounded=np.zeros(len(labels), bool),
            active=region.guaranteed[truth],
            p_values=region.p_values[truth],
            smoothed_p_values=true_ranks.compute_p_values(monitor_tau)[:, 0],
            type_sizes=ranks.sizes[truth],
            examples_seen=examples_seen,
            examples_at_label=examples_seen,
            times_ms=times_ms,
            delays_ms=np.zeros_like(times_ms),
            weights=np.array([example.weights.trial for example in examples]),
            calibrates=np.array([example.weights.calibrates for example in examples]),
        )

    def _evaluate_predictions(self, examples: list[PendingExample]) -> Trials:
        """Evaluate each label against the region that was published."""
        groups, labels, examples_at_label, times_ms, predicted_ms = _stack_columns(examples)
        taxonomy, output = self._model.taxonomy, self._output
        types = taxonomy.type_table[groups, labels]
        snapshots = [each.state.prediction for each in examples if each.state.prediction]
        records = read_label_records(snapshots, labels)
        active = records["level"] > 0
        levels, rows = np.where(active, records["level"], taxonomy.levels[types]), []
        for example, snapshot, type_, level in zip(
            examples, snapshots, types.tolist(), levels.tolist(), strict=True
        ):
            state, region = example.state, snapshot.region
            label = taxonomy.labels[state.label]
            error = label not in region
            rows.append((error, len(region), snapshot.bounded, snapshot.examples_seen))
            outcome = Outcome(state.id, taxonomy.type_names[type_], label, region, error)
            output.outcomes.append(outcome)
            if state.batch_key == SINGLE_OBJECT:
                if example.weights.calibrates:
                    region_outcome = classify_outcome([len(region)])
                    output.batch_trials.append(BatchTrial(error, region_outcome, level))
            elif example.weights is REPRESENTATIVE:
                self._evaluate_member(state, error, level, snapshot.bounded)
            else:  # Under selective labels, the fully labelled batches are the hardest ones.
                self.discard_batches([state])
        errors, region_sizes, bounded, examples_seen = np.array(rows, np.int64).T.copy()
        return Trials(
            types=types,
            labels=labels,
            errors=errors.astype(bool),
            region_sizes=region_sizes,
            levels=levels,
            bounded=bounded.astype(bool),
            active=active,
            p_values=records["p_value"].copy(),
            smoothed_p_values=records["smoothed"].copy(),
            type_sizes=records["size"].astype(np.int64),
            examples_seen=examples_seen,
            examples_at_label=examples_at_label,
            times_ms=times_ms,
            delays_ms=np.maximum(times_ms - predicted_ms, 0),
            weights=np.array([example.weights.trial for example in examples]),
            calibrates=np.array([example.weights.calibrates for example in examples]),
        )

    def _open_batch(self, request: PredictionRequest, prediction: Prediction) -> int:
        members = request.batch.members
        if any(member.seen for member in members):
            return NOT_EVALUATED
        indices = {member.state.trial_index: index for index, member in enumerate(members)}
        key, has_joint_level = members[0].state.trial_index, request.method != "independent"
        labels = [NO_INDEX] * len(members)
        self.batches[key] = BatchEvaluation(indices, labels, has_joint_level, prediction.outcome)
        return key

    def _evaluate_member(self, state: ObjectState, error: bool, level: float, exact: bool) -> None:
        """Add a member's result to its batch, and emit the batch's trial after the last member."""
        if state.batch_key not in self.batches:
            return
        batch = self.batches[state.batch_key]
        batch.labels[batch.unlabelled_members.pop(state.trial_index)] = state.label
        batch.error |= error
        batch.level += level / len(batch.labels) if exact else level
        if batch.unlabelled_members:
            return
        self.discard_batches([state])
        if batch.labellings is not None:
            labellings = np.frombuffer(batch.labellings, "<u2").reshape(-1, len(batch.labels))
            batch.error = not (labellings == batch.labels).all(axis=1).any()
        joint_level = batch.level if batch.has_joint_level else None
        self._output.batch_trials.append(BatchTrial(batch.error, batch.outcome, joint_level))


def _stack_columns(examples: list[PendingExample]) -> Ints:
    rows = [
        (e.state.group, e.state.label, e.examples_seen, e.time_ms, e.state.timestamp_ms)
        for e in examples
    ]
    return np.array(rows, np.int64).T.copy()
