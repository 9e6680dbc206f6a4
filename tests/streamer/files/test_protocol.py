import numpy as np
import pytest

from tests.support.files import format_json_lines, read_events, write_file

TABLE = "id,x,label\n" + "".join(f"{id},0.5,y\n" for id in "abcde")


@pytest.fixture
def read_order(tmp_path):
    """Format each event as the first letter of its type, followed by its id."""

    def read_order(content, **options):
        events = read_events(write_file(tmp_path, content, "input"), **options)
        return " ".join(f"{type(event).__name__[0]}{event.id}" for event in events)

    return read_order


def test_a_label_follows_the_last_object_of_its_batch(read_order):
    assert read_order(TABLE) == "Oa La Ob Lb Oc Lc Od Ld Oe Le"
    assert read_order(TABLE, settings=["batch.size=2"]) == "Oa Ob La Lb Oc Od Lc Ld Oe Le"


def test_named_batches_may_interleave(read_order):
    content = "id,batch,batch_size,x,label\na,p,2,1,y\nb,q,2,1,y\nc,q,2,1,y\nd,p,2,1,y\n"
    assert read_order(content) == "Oa Ob Oc Lb Lc Od La Ld"


def test_a_label_is_emitted_delay_rows_after_its_object(read_order):
    assert read_order(TABLE, delay=2) == "Oa Ob Oc La Od Lb Oe Lc Ld Le"
    assert read_order(TABLE, delay=0) == read_order(TABLE)


def test_a_table_can_be_read_as_examples_or_as_objects(read_order):
    assert read_order(TABLE + "f,0.5,\n", role="examples") == "Ea Eb Ec Ed Ee"
    assert read_order(TABLE + "f,0.5,\n", role="objects") == "Oa Ob Oc Od Oe Of"


EVENTS = format_json_lines(
    {"id": "a", "features": [1]},
    {"id": "b", "label": 1},
    {"id": "b", "features": [1]},
    {"id": "a", "label": 1},
    {"id": "c", "features": [1], "label": 1},
    {"id": "d", "features": [1]},
    {"id": "a", "label": 2},
    {"id": "a", "retract": True},
)


def test_json_lines_keep_their_order(read_order):
    assert read_order(EVENTS) == "Oa Lb Ob La Ec Od La Ra"
    assert read_order(EVENTS, predict_examples=True) == "Oa Lb Ob La Oc Lc Od La Ra"


def test_the_examples_role_joins_objects_with_their_labels(read_order):
    assert read_order(EVENTS, role="examples") == "Eb Ea Ec La Ra"


def test_the_objects_role_emits_no_labels(read_order):
    assert read_order(EVENTS, role="objects") == "Oa Ob Oc Od"


def test_a_shuffle_is_numpys_permutation_of_the_rows(read_order):
    order = np.random.default_rng(3).permutation(5)
    assert read_order(TABLE, shuffle=3) == " ".join(f"O{'abcde'[n]} L{'abcde'[n]}" for n in order)


def test_a_shuffle_keeps_each_label_after_its_object(read_order):
    objects = [{"id": id, "features": [1]} for id in "abcde"]
    labels = [{"id": id, "label": 1} for id in "abcde"]
    assert read_order(format_json_lines(*objects, *labels), shuffle=3) == read_order(
        TABLE, shuffle=3
    )
