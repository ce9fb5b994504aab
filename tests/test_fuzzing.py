import random

import pytest

from tests.fuzzing import READERS, try_one


@pytest.mark.parametrize("reader", READERS)
def test_a_short_seeded_round_finds_nothing(reader):
    rng = random.Random(1)
    assert [find for _ in range(500) if (find := try_one(reader, rng))] == []
