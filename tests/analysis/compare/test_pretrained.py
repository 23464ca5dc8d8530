"""`diff` on a pretrained model: faults at several depths, beside their healthy twins."""

import copy
import functools
import shutil

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from graphdbg.analysis.compare import verdict
from graphdbg.analysis.compare.verdict import verdict_on
from graphdbg.backends.registry import stand_in_for
from graphdbg.model.run import EVERYTHING
from graphdbg.session.options import Options
from graphdbg.session.recorder import Recorder
from graphdbg.text.verdict import verdict_page

pytestmark = pytest.mark.slow
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
TEXTS = ["The loss turned to NaN on the third day, and nobody knew why.", "It was a log of zero."]
DEPTHS = [0, 3, 5]


class Encoder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state


def cut_vocabulary(model, ids):
    """The table is half of the bytes, so only the used rows stay. Gives them, and the new ids."""
    rows, new_ids = np.unique(np.append(ids, np.arange(64)), return_inverse=True)
    table = model.get_input_embeddings().weight.data
    table[: len(rows)] = table[rows]
    model.resize_token_embeddings(len(rows))
    return rows, new_ids[: np.size(ids)].reshape(np.shape(ids))


class Keeper(Recorder):
    """Holds the run in memory, since writing and reading the weights is slow."""

    def _write(self, run, fault=False):
        self.run = run


def run_of(target, call):
    keeper = Keeper(Options(), lambda number, call: EVERYTHING)
    with torch.no_grad():
        call(stand_in_for(target, keeper))
    return keeper.run


@pytest.fixture(scope="module", autouse=True)
def references_are_measured_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdict, "Tensors", functools.lru_cache(4)(verdict.Tensors))
        yield


class Lab:
    def __init__(self, folder):
        try:
            self.model = Encoder(transformers.AutoModel.from_pretrained(MODEL)).eval()
            tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True)
        except OSError as error:
            pytest.skip(f"{MODEL} cannot be downloaded: {error}")
        self.folder = folder
        self.rows, ids = cut_vocabulary(self.model.bert, tokens.input_ids)
        self.feeds = {"input_ids": ids, "attention_mask": np.array(tokens.attention_mask)}
        self._inputs = tuple(map(torch.tensor, self.feeds.values()))
        self.exported = torch.onnx.export(self.model, self._inputs, verbose=False).model_proto
        del self.exported.graph.value_info[:]
        self.in_torch = self.of_module(self.model)
        self.in_onnx = self.of_proto(self.exported)

    def of_module(self, module):
        return run_of(module, lambda watched: watched(*self._inputs))

    def of_proto(self, proto, **more):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return run_of(session, lambda watched: watched.run(None, self.feeds | more))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    yield Lab(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def conversions(lab):
    path = lab.folder / "int8.onnx"
    quantization.quantize_dynamic(copy.deepcopy(lab.exported), path)
    half = convert_float_to_float16(copy.deepcopy(lab.exported), keep_io_types=True)
    return {"float32": lab.exported, "float16": half, "int8": onnx.load(path)}


def answer(a, b):
    return verdict_on(a, b).as_json()


def nodes_of(proto, module, op_type):
    def is_in(node):
        return any(f"{module}: " in each.value for each in node.metadata_props)

    return [node for node in proto.graph.node if node.op_type == op_type and is_in(node)]


def scaled(proto, name, factor):
    weight = next(each for each in proto.graph.initializer if each.name == name)
    values = onnx.numpy_helper.to_array(weight)
    weight.CopyFrom(onnx.numpy_helper.from_array(values * values.dtype.type(factor), name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_in_half_precision_agrees(lab, dtype):
    found = answer(lab.in_torch, lab.of_module(copy.deepcopy(lab.model).to(dtype)))
    assert found["verdict"] == "agree" and found["paired"]["tensors"] == found["paired"]["of_a"]


def with_a_wrong_activation(layer):
    layer.intermediate.intermediate_act_fn = torch.nn.ReLU()
    return "intermediate"


def with_a_wrong_epsilon(layer):
    layer.output.LayerNorm.eps = 1.0
    return "output.LayerNorm"


def with_a_transposed_weight(layer):
    layer.attention.self.value.weight.data = layer.attention.self.value.weight.data.T.clone()
    return "attention.self.value"


def with_a_wrong_scale(layer):
    layer.attention.self.scaling = 1.0
    return "attention.self"


@pytest.mark.parametrize(
    ("plant", "depth"),
    [
        (with_a_wrong_activation, 0),
        (with_a_wrong_activation, 5),
        (with_a_wrong_epsilon, 3),
        (with_a_transposed_weight, 4),
        (with_a_wrong_scale, 2),
    ],
)
def test_a_bug_in_bfloat16_is_found_behind_the_rounding(lab, plant, depth):
    half = copy.deepcopy(lab.model).bfloat16()
    part = plant(half.bert.encoder.layer[depth])
    found = answer(lab.in_torch, lab.of_module(half))
    assert found["first"]["module"].startswith(f"bert.encoder.layer.{depth}.{part}")
    assert bool(found["weights_that_differ"]) == (plant is with_a_transposed_weight)


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_an_export_and_its_conversions_agree(lab, conversions, precision):
    converted = lab.of_proto(conversions[precision])
    for original in (lab.in_torch, lab.in_onnx):
        found = answer(original, converted)
        assert found["verdict"] == "agree" and len(found["results"]) == 1
        assert found["paired"]["tensors"] > 70


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_a_swapped_op_is_found(lab, conversions, precision, depth):
    proto, module = copy.deepcopy(conversions[precision]), f"layer.{depth}.intermediate"
    if gelu := nodes_of(proto, module, "Gelu"):
        gelu[0].op_type = "Sigmoid"
        del gelu[0].attribute[:]
    else:
        nodes_of(proto, module, "Erf")[0].op_type = "Cos"
    original = lab.in_torch if precision == "float32" else lab.in_onnx
    assert module in answer(original, lab.of_proto(proto))["first"]["module"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_slightly_wrong_epsilon_in_an_export_is_found(lab, depth):
    proto, module = copy.deepcopy(lab.exported), f"layer.{depth}.attention.output.LayerNorm"
    (node,) = nodes_of(proto, module, "LayerNormalization")
    next(each for each in node.attribute if each.name == "epsilon").f = 1e-3
    first = answer(lab.in_torch, lab.of_proto(proto))["first"]
    assert first["module"].endswith(module) and first["b"]["op_type"] == "LayerNormalization"
    assert first["a"]["file"].endswith("modeling_bert.py") and first["error"] < 1e-2


def test_a_weight_that_differs_is_said_first(lab):
    proto, name = copy.deepcopy(lab.exported), "bert.encoder.layer.2.output.dense.bias"
    scaled(proto, name, 1.1)
    found = answer(lab.in_torch, lab.of_proto(proto))
    assert [each["a"] for each in found["weights_that_differ"]] == [f"{name}:0"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_wrong_quantization_scale_is_found(lab, conversions, depth):
    proto, module = copy.deepcopy(conversions["int8"]), f"layer.{depth}.output.dense"
    weight = nodes_of(lab.exported, module, "MatMul")[0].input[1]
    scaled(proto, f"{weight}_scale", 4)
    assert module in answer(lab.in_onnx, lab.of_proto(proto))["first"]["module"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_missing_last_layer_is_named(lab, dtype):
    short = copy.deepcopy(lab.model).to(dtype)
    del short.bert.encoder.layer[5]
    runs = lab.in_torch, lab.of_module(short)
    for a, b in (runs, runs[::-1]):
        assert answer(a, b)["first"]["module"] == "bert.encoder.layer.5"
    assert (
        "A has 6 layers with weights there that B lacks" in verdict_page(verdict_on(*runs)).text()
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_pytorchs_dynamic_quantization_agrees_until_an_op_is_swapped(lab, dtype):
    packed = torch.ao.quantization.quantize_dynamic(lab.model, {torch.nn.Linear}, dtype)
    assert answer(lab.in_torch, lab.of_module(packed))["verdict"] == "agree"
    packed.bert.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.Sigmoid()
    assert "layer.0.intermediate" in answer(lab.in_torch, lab.of_module(packed))["first"]["module"]


def test_an_export_that_spells_out_its_layer_norms_agrees(lab):
    """Their many small statistics lie near each other, and make pairs by chance."""
    try:
        published = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"The export cannot be downloaded: {error}")
    proto = onnx.load(published)
    table = next(each for each in proto.graph.initializer if "word_embeddings" in each.name)
    rows = onnx.numpy_helper.to_array(table)[lab.rows]
    table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))
    other = lab.of_proto(proto, token_type_ids=0 * lab.feeds["input_ids"])
    found = answer(lab.in_torch, other)
    assert found["verdict"] == "agree" and found["inputs_of_one_side"] == []


@pytest.fixture(scope="module")
def gpt():
    """Its activation is a row of eight ops, and a few huge values dwarf all others."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT, use_cache=False).eval()
        tokens = transformers.AutoTokenizer.from_pretrained(GPT)(TEXTS[0], return_tensors="pt")
    except OSError as error:
        pytest.skip(f"{GPT} cannot be downloaded: {error}")
    ids = torch.tensor(cut_vocabulary(model, tokens.input_ids.numpy())[1])

    def run_on(model):
        return run_of(model, lambda watched: watched(ids))

    return run_on(model), model.bfloat16(), run_on


def overwrite_a_logit(module, given, logits):
    logits[..., 13] = 1e3


@pytest.mark.parametrize(
    ("plant", "module"),
    [
        (lambda model: None, None),
        (lambda model: model.transformer.h.pop(5), "transformer.h.5"),
        (lambda x: setattr(x.transformer.h[4].mlp, "act", torch.nn.SiLU()), "transformer.h.4.mlp"),
        (lambda model: model.lm_head.register_forward_hook(overwrite_a_logit), "lm_head"),
    ],
)
def test_a_row_of_unpaired_ops_excuses_no_bug_in_bfloat16(gpt, plant, module):
    original, half, run_on = gpt
    plant(half := copy.deepcopy(half))
    runs = original, run_on(half)
    for a, b in (runs, runs[::-1]):
        first = answer(a, b)["first"]
        assert first["module"].startswith(module) if module else first is None
