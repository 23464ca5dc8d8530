"""What a report says of where a fault is, and that it says it once."""

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import graphdbg
from tests.analysis.nan.support import code, fault, raised, trained, weight
from tests.support import started


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes))


def test_the_library_line_the_module_and_the_sample():
    model, tokens = llama().half(), torch.tensor([[1, 2, 3], [4, 5, 6], [7, 19, 9]])
    with torch.no_grad():
        model.model.embed_tokens.weight[19] = 60000
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].input_layernorm.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.layers[0].mlp.register_forward_hook(lambda _, given, out: out + 10000)
    error = raised(lambda: graphdbg.guard(model)(input_ids=tokens))
    origin = error.details["origin"]
    assert origin["file"] == __file__ and origin["library"]["function"] == "forward"
    assert "residual + hidden_states" in code(origin["library"]) in error.report
    assert "in model.layers.0 (LlamaDecoderLayer)" in error.report
    assert "in sample 2 of input_ids" in error.details["cause"]


def test_an_op_of_the_users_own_has_no_library_line():
    assert fault(lambda x: x.log(), [0.0]).details["origin"]["library"] is None


def test_the_sample_is_followed_through_reshapes():
    x = torch.ones(4, 3, 2)
    x[2, 1, 0] = 0
    cause = fault(lambda x: x.transpose(0, 1).reshape(-1, 2).log(), x).details["cause"]
    assert cause.endswith("first at [6, 0], in x[2, 1]")  # it may be time-first


def test_no_sample_is_named_once_they_are_mixed():
    assert "sample" not in fault(lambda x: x.sum(0).log(), torch.zeros(4, 3)).details["cause"]


def test_inputs_go_by_a_telling_name():
    w = weight(0.0)
    error = raised(lambda: trained(lambda: w.detach().clone().log().sum() + w.sum(), [w]))
    assert not any(x["tensor"].startswith(("detach", "clone")) for x in error.details["inputs"])


@pytest.mark.parametrize("fetches_the_loss", [False, True])
def test_a_value_and_its_gradient_are_one_origin(engine, fetches_the_loss):
    w = engine.Variable([0.0, 1.0])
    loss = engine.reduce_mean(engine.log(w))
    step = engine.train.GradientDescentOptimizer(0.1).minimize(loss)
    guarded = graphdbg.guard(started(engine))
    details = raised(lambda: guarded.run([step, loss] if fetches_the_loss else step)).details
    assert not details["other_origins"] and not details["harmless"]


@pytest.mark.parametrize("trace", [False, True])
def test_twenty_weights_with_one_lost_epsilon_are_told_once(trace):
    weights = [weight(1.0, 1.0, dtype=torch.float16) for _ in range(20)]

    def watch(step):
        return graphdbg.guard(step, trace=trace)

    error = raised(
        lambda: trained(lambda: sum(w[0] for w in weights), weights, 1, torch.optim.Adam, watch)
    )
    assert "epsilon" in error.details["cause"] and not error.details["other_origins"]
    assert "and 17 more" in error.report and "independent" not in error.report


def test_two_faults_stay_two():
    error = fault(lambda x: x[0].log() + x[1].log(), [0.0, -1])
    assert len(error.details["other_origins"]) == 1 and "2 independent origins" in error.report


def test_a_count_says_what_it_leaves_out():
    cause = fault(lambda x: x.log()[:2], [1.0, 0, 0, 0]).details["cause"]
    assert "1 of 4 elements" in cause and "not counting 2" in cause


def test_a_hand_written_backward_keeps_its_own_line():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(context, grad):
            return grad / context.saved_tensors[0]

    class Model(nn.Linear):
        def forward(self, x):
            return Root.apply(self.weight * x)

    model = Model(1, 1)
    error = raised(lambda: trained(lambda: model(torch.zeros(1)).sum(), model.parameters()))
    assert code(error.details["origin"]).startswith("return grad /")
    assert "in a hand-written backward" in error.report


def test_the_infinity_inside_a_test_is_neither_an_origin_nor_harmless():
    def step(x):
        y = x.log()
        assert torch.isfinite(y).all() and not torch.isinf(y).any(), "not finite"

    with pytest.raises(AssertionError) as caught:
        graphdbg.guard(step)(torch.tensor([1.0, -1.0]))
    [report] = caught.value.__notes__
    assert "That is because log:0 is nan" in report
    assert report.count("Origin") == 1 and "Harmless" not in report
    answer = fault(lambda x: (x * torch.isclose(x, x)).log(), [1.0, 0.0]).details
    assert answer["harmless"] == []
