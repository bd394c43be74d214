from collections import OrderedDict

import torch

from oomguard._plans.split.pieces import layouts
from oomguard._tree import Tree


def test_the_first_guess_cuts_all_that_is_as_long_as_the_batch():
    tensors = {"x": torch.zeros(3, 5), "table": torch.zeros(7), "state": torch.zeros(2, 3)}
    assert dict(layouts(tensors, None)[0]) == {"x": 0, "state": 1}


def test_a_square_mask_may_also_be_unbatched():
    assert (("x", 1),) in layouts({"x": torch.zeros(4, 4, 2), "mask": torch.zeros(4, 4)}, None)


def test_containers_are_rebuilt_as_copies_of_their_own_type():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    value = [OrderedDict(b=1, a=(2,)), Attributes(x=3), torch.ones(2).max(0)]
    copy = Tree(value).build({})
    assert copy == value and [*map(type, copy)] == [*map(type, value)]
    assert copy[0] is not value[0] and copy[1].x == 3


def test_an_unknown_object_or_a_cycle_is_opaque():
    cycle = []
    cycle.append(cycle)
    assert [Tree([value]).opaque() for value in (object(), cycle, "text")] == [
        "object",
        "list",
        None,
    ]
