"""Encodes predictions as JSON records within a broker's default limit of 1 MiB."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from streamer.engine.outputs import Labelling, ObjectPrediction, Prediction

MAX_PART_BYTES = 900_000

_encode = msgspec.json.Encoder().encode

_Item = ObjectPrediction | Labelling


def encode_prediction(prediction: Prediction, max_bytes: int = MAX_PART_BYTES) -> list[bytes]:
    """Return one record, or several parts that partition the objects and labellings."""
    encoded = _encode(prediction)
    if len(encoded) < max_bytes:
        return [encoded]
    envelope = _encode(_build_part(prediction, [], len(encoded), len(encoded)))
    items: list[_Item] = [*prediction.objects, *(prediction.labellings or ())]
    groups = _group_items(items, max_bytes - len(envelope))
    return [
        _encode(_build_part(prediction, group, number, len(groups)))
        for number, group in enumerate(groups, start=1)
    ]


def _build_part(
    prediction: Prediction, items: list[_Item], part: int, part_count: int
) -> Prediction:
    labellings = [item for item in items if isinstance(item, Labelling)]
    return replace(
        prediction,
        objects=[item for item in items if isinstance(item, ObjectPrediction)],
        labellings=None if prediction.labellings is None else labellings,
        part=part,
        parts=part_count,
    )


def _group_items(items: list[_Item], max_bytes: int) -> list[list[_Item]]:
    groups: list[list[_Item]] = [[]]
    group_bytes = 0
    for item in items:
        for piece, size in _split_item(item, max_bytes):
            if group_bytes + size > max_bytes:
                groups.append([])
                group_bytes = 0
            groups[-1].append(piece)
            group_bytes += size
    return groups


def _split_item(item: _Item, max_bytes: int) -> Iterator[tuple[_Item, int]]:
    """Yield pieces and their sizes, halving the labels of any item above `max_bytes`."""
    size = len(_encode(item)) + len(",")
    count = len(item.labels if isinstance(item, Labelling) else item.p_values or item.region)
    if size <= max_bytes or count <= 1:
        yield item, size
        return
    for half in (slice(count // 2), slice(count // 2, None)):
        if isinstance(item, Labelling):
            piece: _Item = replace(item, labels=item.labels[half])
        else:
            p_values = item.p_values and dict(list(item.p_values.items())[half])
            levels = {
                k: v
                for k, v in (item.adjusted_levels or {}).items()
                if k in (p_values or item.region[half])
            } or None
            piece = replace(
                item, region=item.region[half], p_values=p_values, adjusted_levels=levels
            )
        yield from _split_item(piece, max_bytes)
