import math

import pytest
import torch
from rankwise._record.layout import Placement, flat_part

CUTS = [
    [[(2, 2)], [(0, 6)], [(0, 3)]],
    [[(0, 4)], [(1, 1), (4, 2)], [(0, 3)]],
    [[(0, 1), (3, 1)], [(0, 6)], [(1, 2)]],
]


@pytest.mark.parametrize("held", CUTS)
def test_a_flat_part_of_a_shard_names_the_same_elements_as_indexing(held):
    shard = torch.arange(72).view(4, 6, 3)
    for dim, ranges in enumerate(held):
        shard = torch.cat([shard.narrow(dim, *each) for each in ranges], dim)
    size = math.prod(shard.shape)
    for begin, count in [(0, 0), (0, 5), (4, 13), (size - 7, 7), (size, 0)]:
        part = flat_part(list(shard.shape), Placement([4, 6, 3], held), begin, count)
        assert part.flat and part.whole == [4, 6, 3]
        indices = [index for start, length in part.held[0] for index in range(start, start + length)]
        assert indices == shard.flatten()[begin : begin + count].tolist()


def test_a_flat_part_that_is_the_whole_keeps_its_shape():
    assert flat_part([2, 3], None, 0, 6) == Placement([2, 3], [[(0, 2)], [(0, 3)]])
