import jaxmc
from tests.helpers import assert_same, key, normal, short


def test_a_whole_float_is_a_depth():
    assert_same(*(short(key(), normal, 0.0, jaxmc.nuts(max_depth=depth)).draws for depth in (5.0, 5)))
