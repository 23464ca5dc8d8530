import gc

import numpy as np
import pytest
import torch

from graphdbg.backends.torch.replay.trace.versions import Versions, left_to_us
from graphdbg.backends.torch.tensors import to_host


def test_storages_may_die_by_a_collection_while_they_are_gone_through():
    memory, cycle = Versions([]), []
    cycle += [cycle, *(torch.ones(1) for _ in range(5000))]
    for tensor in cycle[1:]:
        memory.made(tensor).drop("not kept")
    memory.forget_storages()
    thresholds = gc.get_threshold()
    gc.collect()
    young = [cycle[1:]]  # garbage that the very next collection finds
    young.append(young)
    cycle.clear()
    del young, tensor
    gc.set_threshold(100)
    try:
        memory.forget_storages()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert not memory._storages


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot count the users of a storage")
def test_only_memory_that_the_program_has_let_go_of_is_left_to_us():
    size, memory = 100_000, Versions([])
    kept, array = torch.ones(size), np.ones(size)
    viewed, converted, dropped = (torch.ones(size) for _ in range(3))
    still_held = [viewed[:1], converted.numpy()]
    theirs = [kept, viewed, converted, torch.from_numpy(array), torch.ones(size).share_memory_()]
    values = [memory.made(each) for each in (dropped, dropped.view(10, -1).t(), *theirs)]
    del viewed, converted, dropped, theirs
    assert left_to_us(values) == set(values[:2]) and still_held
    assert np.shares_memory(*(to_host(each.tensor, is_ours=True) for each in values[:2]))
