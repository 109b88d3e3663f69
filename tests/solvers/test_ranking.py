import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewshift.utils.arrays import find_top_indices


@given(st.integers(1, 15), st.integers(15, 3000), st.sampled_from([3, 10**6]), st.integers(0, 99))
def test_ranking_finds_the_highest_scores_in_order_with_or_without_ties(count, width, kinds, seed):
    scores = np.random.default_rng(seed).integers(kinds, size=(4, width)).astype(np.float32)
    columns = find_top_indices(scores, count)
    assert all(len(set(row)) == count for row in columns.tolist())
    np.testing.assert_array_equal(
        np.take_along_axis(scores, columns, 1), -np.sort(-scores)[:, :count]
    )
