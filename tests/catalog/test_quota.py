from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.catalog.quota import Quota


def taken(houses, count, per_house):
    quota = Quota(count, per_house)
    for episode, house in enumerate(houses):
        if quota.missing:
            quota.offer(episode, house)
    return quota.taken()


@given(st.lists(st.integers(0, 5), max_size=40), st.integers(1, 45), st.integers(1, 3))
def test_a_quota_is_exact_and_even_and_a_larger_one_keeps_it(houses, count, per_house):
    chosen = taken(houses, count, per_house)
    assert len(set(chosen)) == len(chosen) == min(count, len(houses))
    assert taken(houses, count + 1, per_house)[: len(chosen)] == chosen
    used, offered = Counter(houses[episode] for episode in chosen), Counter(houses)
    assert all(max(used.values()) - used[house] <= per_house for house in offered if used[house] < offered[house])
