"""Exact rankmax and semi-Bonferroni regions, by branch and bound over the labellings.

At each node, an object's label is pruned if no labelling that keeps it could have a p-value
above the level. docs/batches.md derives the p-values and their bounds.
"""

from typing import Any, NamedTuple

from conformal.arrays import Bools, Floats, Ints
from conformal.kernels import ranks
from conformal.kernels.compiler import inlined, inner, kernel
from conformal.kernels.labellings import SearchWorkspace, bound_scores, select_candidates
from conformal.kernels.tables import Records

OVER_BUDGET = -1


class SearchProblem(NamedTuple):
    lists: Records  # by type
    types: Ints  # [object, label]
    levels: Floats  # [object, label]: the level that the p-value must exceed
    tau: float
    rankmax: bool  # or else semi-Bonferroni
    budget: int


class SearchState(NamedTuple):
    allowed: Bools  # [depth, object, label]; depth 0 is left as a superset of the region
    branches: Ints  # by depth: the object whose labels are being tried
    labels: Ints  # by object, at a leaf
    types: Ints
    scores: Floats
    labellings: Ints  # [labelling, object]
    p_values: Floats


@inlined
def _count_stored(
    near: Any, task: SearchProblem, work: SearchWorkspace, changed: int, type_: int, score: float
) -> int:
    """Count the stored examples of `type_` that can score at least `score`."""
    greater, equal = ranks.rank_score(task.lists[type_], score)
    count = greater + equal
    for example in work.changed[:changed]:
        if near.example_types[example] == type_:
            count += int(work.new_scores[example] >= score) - int(work.old_scores[example] >= score)
    return count


@inner
def _bound_ties(
    task: SearchProblem, allowed: Bools, work: SearchWorkspace, type_: int, floor: float
) -> int:
    """Bound the batch members of `type_` that can share one score of at least `floor`."""
    max_ties, (size, labels) = 1, allowed.shape
    for member in range(size):
        for label in range(labels):
            if not allowed[member, label] or task.types[member, label] != type_:
                continue
            # Where several ranges overlap, they do so at the start of one of them.
            point, ties = max(work.low[member, label], floor), 1
            if point > work.high[member, label]:
                continue
            for peer in range(size):
                for peer_label in range(labels if peer != member else 0):
                    covers = work.low[peer, peer_label] <= point <= work.high[peer, peer_label]
                    is_allowed = allowed[peer, peer_label]
                    if is_allowed and covers and task.types[peer, peer_label] == type_:
                        ties += 1
                        break
            max_ties = max(max_ties, ties)
    return max_ties


@inner
def _prune_labels(
    near: Any, task: SearchProblem, allowed: Bools, work: SearchWorkspace, changed: int
) -> tuple[int, int]:
    """Disallow the labels that cannot pass. Return their count and the cost."""
    pruned, cost, size = 0, allowed.size, len(allowed)
    for member in range(size):
        for label in range(allowed.shape[1]):
            if not allowed[member, label]:
                continue
            type_, low = task.types[member, label], work.low[member, label]
            above = _count_stored(near, task, work, changed, type_, low)
            stored, level = (ranks.get_size(task.lists[type_]), task.levels[member, label])
            cost += 4 * size + changed
            if not task.rankmax:
                fails = not size * ((above + 1) / (stored + 1)) > level
            else:
                level *= 1 - 1e-9  # so that rounding cannot prune a borderline label
                fails = size * (above + 1) / (stored + 1) <= level
                if fails and size * (above + size) / (stored + size) > level:
                    ties = _bound_ties(task, allowed, work, type_, low)
                    fails = size * (above + ties) / (stored + ties) <= level
                    cost += allowed.size * size
            if fails:
                allowed[member, label] = False
                pruned += 1
    return pruned, cost


@inlined
def _count_at_least(
    near: Any,
    task: SearchProblem,
    work: SearchWorkspace,
    changed: int,
    state: SearchState,
    type_: int,
    score: float,
) -> int:
    """At a leaf, count the stored and batch scores of `type_` that are at least `score`."""
    count = _count_stored(near, task, work, changed, type_, score)
    for member in range(len(state.scores)):
        count += state.types[member] == type_ and state.scores[member] >= score
    return count


@inner
def _count_top_scores(
    near: Any,
    task: SearchProblem,
    work: SearchWorkspace,
    changed: int,
    state: SearchState,
    type_: int,
    limit: int,
) -> int:
    """Count the top scores of `type_`, up to `limit` and without splitting a tie."""
    stored, best = ranks.get_sorted_scores(task.lists[type_]), 0
    low, high = 0, len(stored)
    while low < high:
        middle = (low + high) // 2
        count = _count_at_least(near, task, work, changed, state, type_, stored[middle])
        if count <= limit:
            best, high = count, middle
        else:
            low = middle + 1
    for index in range(len(state.scores) + changed if best < limit else 0):
        new = index - len(state.scores)
        score = state.scores[index] if new < 0 else work.new_scores[work.changed[new]]
        count = _count_at_least(near, task, work, changed, state, type_, score)
        best = max(best, count) if count <= limit else best
    return best


@inlined
def _count_type(types: Ints, type_: int) -> int:
    count = 0
    for other in types:
        count += other == type_
    return count


@inner
def _compute_rankmax(
    near: Any, task: SearchProblem, work: SearchWorkspace, changed: int, state: SearchState
) -> float:
    """Return the probability that a random batch of these types has a member this extreme."""
    top, top_size = 1, 1  # the smallest fraction of its type that scores as high as a member
    for member in range(len(state.types)):
        type_ = state.types[member]
        count = _count_at_least(near, task, work, changed, state, type_, state.scores[member])
        size = ranks.get_size(task.lists[type_]) + _count_type(state.types, type_)
        if count * top_size < top * size:
            top, top_size = count, size
    hit = hit_strictly = 0.0
    for member in range(len(state.types)):
        type_ = state.types[member]
        if _count_type(state.types[:member], type_):
            continue
        drawn = _count_type(state.types, type_)
        size = ranks.get_size(task.lists[type_]) + drawn
        limit, strict_limit = top * size // top_size, (top * size - 1) // top_size
        extreme = more_extreme = _count_top_scores(near, task, work, changed, state, type_, limit)
        if extreme > strict_limit:
            more_extreme = _count_top_scores(near, task, work, changed, state, type_, strict_limit)
        for draw in range(drawn):
            hit += (1 - hit) * min(extreme / (size - draw), 1.0)
            hit_strictly += (1 - hit_strictly) * min(more_extreme / (size - draw), 1.0)
    return hit if task.tau == 1 else hit_strictly + task.tau * (hit - hit_strictly)


@inner
def _evaluate_leaf(
    near: Any,
    task: SearchProblem,
    allowed: Bools,
    work: SearchWorkspace,
    changed: int,
    state: SearchState,
) -> float:
    """Return the p-value of the only allowed labelling, or -1 if it fails."""
    size = len(allowed)
    for member in range(size):
        for label in range(allowed.shape[1]):
            if allowed[member, label]:
                state.labels[member], state.types[member] = label, task.types[member, label]
                state.scores[member] = work.low[member, label]
    if task.rankmax:
        p_value = _compute_rankmax(near, task, work, changed, state)
        # A p-value that equals the level must not pass it by a rounding error.
        return p_value if p_value > task.levels[0, 0] * (1 + 1e-13) else -1.0
    p_value = 1.0  # formulas (13) and (15); `_prune_labels` has checked each member's own level
    for member in range(size):
        type_ = state.types[member]
        above = _count_stored(near, task, work, changed, type_, state.scores[member])
        p_value = min(p_value, size * ((above + 1) / (ranks.get_size(task.lists[type_]) + 1)))
    return p_value


@inlined
def _choose_branch(label_counts: Ints) -> int:
    """Return the undecided object with the fewest labels, or -1 if all are decided."""
    best = -1
    for member in range(len(label_counts)):
        if label_counts[member] != 1 and (best < 0 or label_counts[member] < label_counts[best]):
            best = member
    return best


@inner
def _enter_next_branch(state: SearchState, depth: int) -> int:
    """Set up the next untried branch at or above `depth`. Return its depth, or 0 for none."""
    for level in range(depth, 0, -1):
        member = state.branches[level]
        parent, child = state.allowed[level], state.allowed[level + 1]
        for label in range(parent.shape[1] if member >= 0 else 0):
            if parent[member, label]:
                _copy_mask(parent, child)
                for other in range(parent.shape[1]):
                    child[member, other] = other == label
                parent[member, label] = False
                return level + 1
    return 0


@inlined
def _copy_mask(source: Bools, target: Bools) -> None:
    for member in range(len(source)):
        for label in range(source.shape[1]):
            target[member, label] = source[member, label]


@kernel
def search_labellings(
    near: Any, task: SearchProblem, work: SearchWorkspace, state: SearchState
) -> int:
    """Return the number of labellings that pass, or OVER_BUDGET."""
    size, depth, count, cost = len(task.types), 1, 0, 0
    candidates = select_candidates(near, state.allowed[1], work)
    while depth > 0:
        allowed, pruned, changed = state.allowed[depth], 1, 0
        while pruned:
            if cost > task.budget:
                return OVER_BUDGET
            changed = bound_scores(near, allowed, work, candidates)
            pruned, prune_cost = _prune_labels(near, task, allowed, work, changed)
            cost += prune_cost + candidates * size
            if depth == 1:
                _copy_mask(allowed, state.allowed[0])
                candidates = candidates if pruned else select_candidates(near, allowed, work)
        state.branches[depth] = _choose_branch(work.label_counts)
        if state.branches[depth] < 0:
            p_value = _evaluate_leaf(near, task, allowed, work, changed, state)
            cost += size * (size + changed) * 16
            if p_value >= 0:
                if count == len(state.p_values):
                    return OVER_BUDGET
                for member in range(size):
                    state.labellings[count, member] = state.labels[member]
                state.p_values[count] = p_value
                count += 1
        depth = _enter_next_branch(state, depth)
    return count
