import json

from streamer.engine.outputs import Labelling, ObjectPrediction, Prediction
from streamer.formats.encode import MAX_PART_BYTES, encode_prediction


def make_prediction(object_count, labels, labellings=None):
    p_values = dict.fromkeys(labels, 0.123456789)
    members = [
        ObjectPrediction(f"o{n}", labels, p_values, labels[0], 0.9, 0.1, False, {})
        for n in range(object_count)
    ]
    return Prediction("b", True, "rankmax", "multiple", 4, "9f2c41d0", members, labellings)


def encode_parts(prediction):
    records = encode_prediction(prediction)
    assert max(map(len, records)) <= MAX_PART_BYTES
    return [json.loads(record) for record in records]


def test_an_ordinary_prediction_is_one_record_without_part_numbers():
    (record,) = encode_parts(make_prediction(2, ["a"]))
    assert "part" not in record
    assert [member["id"] for member in record["objects"]] == ["o0", "o1"]


def test_parts_partition_objects_and_labellings_in_order():
    labellings = [Labelling([str(n)] * 50, 0.5) for n in range(4_000)]
    parts = encode_parts(make_prediction(9_000, ["a", "b"], labellings))
    assert [(p["part"], p["parts"], p["batch"]) for p in parts] == [
        (n, 4, "b") for n in range(1, 5)
    ]
    assert [o["id"] for p in parts for o in p["objects"]] == [f"o{n}" for n in range(9_000)]
    assert [x["labels"] for p in parts for x in p["labellings"]] == [x.labels for x in labellings]


def test_an_object_larger_than_a_record_is_split_by_its_labels():
    labels = [f"{n:0200}" for n in range(10_000)]
    prediction = make_prediction(1, labels)
    prediction.objects[0].adjusted_levels = dict.fromkeys(labels, 0.01)
    pieces = [piece for part in encode_parts(prediction) for piece in part["objects"]]
    assert [label for piece in pieces for label in piece["adjusted_levels"]] == labels
    assert [label for piece in pieces for label in piece["region"]] == labels
    assert [label for piece in pieces for label in piece["p_values"]] == labels
