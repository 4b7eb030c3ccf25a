import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.hotpath.job.patches.waits import nonzeros


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.booleans())), st.randoms())
def test_joined_views_hold_the_same_elements_and_none_is_longer(pieces, random):
    values = torch.arange(sum(size for size, _, _ in pieces))
    parts = values.split([size for size, _, _ in pieces]) if pieces else ()
    chosen = [
        part.clone() if apart else part
        for part, (_, counted, apart) in zip(parts, pieces, strict=True)
        if counted
    ]
    random.shuffle(chosen)
    views = list(nonzeros.joined(chosen))
    assert sorted(n for view in views for n in view.tolist()) == sorted(
        n for part in chosen for n in part.tolist()
    )
    assert max(map(len, views), default=0) == max(map(len, chosen), default=0)


def test_neighbours_are_joined():
    largest, *rest = torch.zeros(16).split([8, 2, 2, 4])
    assert [len(view) for view in nonzeros.joined([*rest, largest])] == [8, 8]
