import random

import numpy as np
import pytest

from streamer.config.load import load_config
from streamer.engine.events import ExampleArrived, LabelArrived, ObjectArrived, RetractionArrived
from streamer.formats.decode import RecordDecoder
from streamer.replay.outgoing import KeyRouter, TimestampAssigner, encode_record_value

FEATURES = np.float32([0.1, 1 / 3]).tobytes()
EVENTS = [
    ObjectArrived("a", 0, "here", FEATURES, ("p.x", "y"), {"site": "north"}, "b", 2),
    ExampleArrived("c", 0, "here", "007", FEATURES, ("p.x", "y")),
    LabelArrived("a", 0, "here", "7"),
    RetractionArrived("a", 0, "here"),
]


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("fields.id=@key", "fields.features=data.x", "fields.label=data.y"),
        ('fields.features=["y", "p.x"]', 'fields.attributes=["site"]', "fields.batch=@key"),
    ],
)
def test_the_service_decodes_sent_records_under_any_field_settings(settings):
    config = load_config(None, settings)
    router, decoder = KeyRouter(config), RecordDecoder(config)
    for event in EVENTS:
        key = router.encode_record_key(event, router.assign_routing_key(event))
        decode = (
            decoder.decode_object if isinstance(event, ObjectArrived) else decoder.decode_example
        )
        assert decode(key, encode_record_value(event, config.fields), [], "here", 0) == event


def test_the_widest_object_fits_a_record():
    features = np.random.default_rng(0).normal(size=65_536).astype("<f4").tobytes()
    value = encode_record_value(ObjectArrived("a", 0, "here", features), load_config().fields)
    assert len(value) < 900_000
    assert (
        RecordDecoder(load_config()).decode_object(None, value, [], "here", 0).features == features
    )


def test_a_batch_and_its_labels_share_a_key():
    router = KeyRouter(load_config(None, ["batch.size=2"]))
    batches = {"a": None, "b": "named", "c": None, "d": None, "e": "named"}
    objects = [
        ObjectArrived(object_id, 0, "", FEATURES, batch=batch)
        for object_id, batch in batches.items()
    ]
    labels = [LabelArrived(object_id, 0, "", "y") for object_id in batches]
    keys = [router.assign_routing_key(event) for event in objects + labels]
    assert keys == ["a", "named", "a", "d", "named"] * 2


def test_timestamps_preserve_the_send_order_even_if_the_clock_goes_back():
    rng, assigner = random.Random(0), TimestampAssigner()
    object_flags = [rng.random() < 0.5 for _ in range(1_000)]
    merge_keys = [
        (
            assigner.assign_timestamp(is_object, 1_000 + index // 3 + rng.randrange(-5, 5)),
            not is_object,
            index,
        )
        for index, is_object in enumerate(object_flags)
    ]
    assert merge_keys == sorted(merge_keys)
    assert merge_keys[-1][0] < 1_350
