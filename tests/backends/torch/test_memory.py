import gc

import torch

from graphdbg.backends.torch.memory import Memory


def test_storages_may_die_by_a_collection_while_they_are_gone_through():
    memory, cycle = Memory([]), []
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
