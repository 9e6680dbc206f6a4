"""Validates FAISS factory strings, and estimates the training data that they need."""

import re
from functools import cache

POINTS_PER_CENTROID = 39  # FAISS's k-means warns below this

_TEST_FEATURE_COUNTS = (1, 509)  # a string valid for both is valid for any count

# FAISS parses these, and fails or even aborts only once it is given vectors.
_UNSUPPORTED = {
    r"(?<!\d)0+(?!\d)": "a size in it is zero",
    r"HNSW0*1(?!\d)": "a graph needs at least two links for each vector",
    "IDMap|NSG|NNDescent": "the index must accept vectors in several batches, and assign their ids",
    "ZnLattice": "FAISS can't serialise it",
}


def get_min_training_size(description: str) -> int:
    """Return the fewest vectors for which such an index is trained."""
    lists = [int(count) for count in re.findall(r"IVF(\d+)", description)]
    bits = [int(count or 8) for count in re.findall(r"(?:PQ|RQ|LSQ)\d+(?:x(\d+))?", description)]
    bits += map(int, re.findall(r"IMI\d+x(\d+)", description))
    return POINTS_PER_CENTROID * max([4, *lists, *(2**count for count in bits)])


@cache
def check_factory_string(description: str, feature_count: int | None) -> None:
    for count in (feature_count,) if feature_count else _TEST_FEATURE_COUNTS:
        if reason := _find_error(description, count):
            advice = "" if feature_count else "; if it needs a certain dimension, set features"
            raise ValueError(f"index {description!r} can't be used: {reason}{advice}")


def _find_error(description: str, feature_count: int) -> str | None:
    import faiss  # Slow, and reading the settings seldom needs it.

    for pattern, reason in _UNSUPPORTED.items():
        if re.search(pattern, description):
            return reason
    try:
        index = faiss.index_factory(feature_count, description)
    except (RuntimeError, MemoryError, TypeError) as error:
        return "FAISS reports: " + re.sub(r"(?s)^Error in .*:\d+: (Error: )?", "", str(error))
    if isinstance(index, faiss.IndexPreTransform):
        for position in range(index.chain.size()):
            stage = faiss.downcast_VectorTransform(index.chain.at(position))
            if isinstance(stage, faiss.PCAMatrix | faiss.ITQTransform) and stage.d_out > stage.d_in:
                return f"it keeps {stage.d_out} components of {stage.d_in} features"
            if isinstance(stage, faiss.OPQMatrix) and stage.d_out % stage.M:
                return f"{stage.M} doesn't divide {stage.d_out}"
    return None
