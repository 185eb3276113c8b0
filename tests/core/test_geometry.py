import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from molmo_assets.core.geometry import intrinsic_matrices, quaternions_xyzw, without_sign_jumps
from tests.support.truth import pose_matrix


@given(st.lists(st.sampled_from([0.0, 1.0, -1.0]) | st.floats(-1, 1), min_size=4, max_size=4))
def test_quaternions_give_back_their_rotation(numbers):
    assume(np.linalg.norm(numbers) > 0.1)
    rotation = pose_matrix(*(np.array(numbers) / np.linalg.norm(numbers)), 0, 0, 0)[:3, :3]
    (found,) = quaternions_xyzw(rotation[None])
    assert found[3] >= 0
    np.testing.assert_allclose(pose_matrix(*found, 0, 0, 0)[:3, :3], rotation, atol=1e-12)


def test_intrinsics_go_to_their_places_in_the_matrix():
    assert intrinsic_matrices(np.array([[2.0, 3, 4, 5]])).tolist() == [[[2, 0, 4], [0, 3, 5], [0, 0, 1]]]


@given(st.lists(st.booleans(), min_size=1, max_size=400))
def test_a_turning_hand_keeps_its_sign_however_it_was_stored(flips):
    half_angles = np.radians(np.arange(len(flips))) / 2
    smooth = np.column_stack([np.cos(half_angles), np.sin(half_angles), *np.zeros((2, len(flips)))])
    signs = np.where(flips, -1, 1)[:, None]
    assert np.array_equal(without_sign_jumps(smooth * signs), smooth * signs[0])
