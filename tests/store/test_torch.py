import numpy as np
import pytest
import torch

import graphdbg
from tests.store.test_capping import size_of
from tests.store.test_sharing import count
from tests.support import ask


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


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_reads_back_or_says_why_it_has_no_value(tmp_path):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype in sorted(dtypes, key=str):
        if str(dtype).startswith("torch.q"):  # those need a quantizer
            continue
        for size in (32, 32_768):
            bits = torch.zeros(size, dtype=torch.uint8)
            graphdbg.record(lambda x, dtype=dtype: x.view(dtype), tmp_path / str(dtype))(bits)
            run = graphdbg.open_dump(tmp_path / str(dtype)).latest
            assert run.records[-1].dtype == str(dtype).removeprefix("torch.")
            assert all(run.value(each).shape == each.shape for each in run.with_values())
    graphdbg.record(lambda x: x.chalf(), tmp_path / "half")(torch.tensor([1.5 + 2j, torch.inf]))
    run = graphdbg.open_dump(tmp_path / "half").latest
    assert run.value(run.records[-1]).tolist() == [1.5 + 2j, np.inf]
    assert "1.5" in ask(run, f"pt {run.records[-1].tensor_name}")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_as_a_feed_a_frozen_weight_and_a_conjugate_view(tmp_path):
    class Rotation(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", torch.full((100, 100), 1j).chalf().T)

        def forward(self, x):
            return torch.view_as_real((x * self.phase).conj().resolve_conj())

    recorded = graphdbg.record(Rotation(), tmp_path)
    for _ in range(2):
        recorded(torch.tensor([2 + 0j]).chalf())
    run = graphdbg.open_dump(tmp_path).latest
    values = {complex(run.value(x).flat[0]) for x in run.with_values() if "complex" in x.dtype}
    assert values == {2, 1j, 2j, -2j} and [x.tolist() for x in run.feeds.values()] == [[2]]
