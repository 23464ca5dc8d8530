import numpy as np
import torch

import graphdbg
from tests.store.test_capping import size_of
from tests.store.test_sharing import count


def test_a_frozen_layer_and_adams_graph_are_stored_once(tmp_path):
    frozen, head = torch.nn.Linear(512, 512).requires_grad_(False), torch.nn.Linear(512, 1)
    optimizer = torch.optim.Adam(head.parameters())

    def step(x):
        optimizer.zero_grad()
        head(frozen(x)).square().mean().backward()
        optimizer.step()

    recorded = graphdbg.record(step, tmp_path)
    for _ in range(8):
        recorded(torch.randn(2, 512))
    assert count(tmp_path, "graphs") == 2  # the first step also makes Adam's state
    assert count(tmp_path, "values") == 1
    assert all(size_of(each) < frozen.weight.nbytes / 4 for each in tmp_path.glob("run_*"))
    runs = graphdbg.open_dump(tmp_path).runs
    assert len({run.node("optimizer/addcdiv_").attrs["value"] for run in runs}) == 8
    square = [runs[-1].value(each) for each in runs[-1].records if each.shape == (512, 512)]
    np.testing.assert_equal(square, [frozen.weight.numpy(), frozen.weight.numpy().T])
