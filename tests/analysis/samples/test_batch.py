"""A sample is named only if the elements lead back to it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphdbg
from graphdbg.analysis.nan.diagnosis import diagnose
from graphdbg.analysis.nan.report import Report
from graphdbg.model.spike import Spike
from tests.analysis.nan.support import fault
from tests.support import ask

SAMPLES, STEPS, WORDS, GARBAGE = 6, 10, 12, 2
LENGTHS = torch.tensor([10, 10, 5, 3, 3, 4])


def tokens_and_labels():
    """A model that repeats its input gets every sample right but one."""
    tokens = (torch.arange(SAMPLES)[:, None] + torch.arange(STEPS)) % WORDS
    labels = tokens.clone()
    labels[GARBAGE] = (labels[GARBAGE] + 1) % WORDS
    return tokens, labels, torch.arange(STEPS) < LENGTHS[:, None]


def repeating(tokens):
    return nn.Embedding.from_pretrained(torch.eye(WORDS) * 12, freeze=False)(tokens)


def explained(step, arguments, root, **facts):
    loss = graphdbg.record(step, root)(*arguments)
    run = graphdbg.open_dump(root).latest
    vars(run).update({"spike": Spike((), loss.item()), **facts})
    return ask(run, "why"), Report(diagnose(run)).as_json()["spike"]


def flat(scores, labels):
    return functional.cross_entropy(scores.reshape(-1, WORDS), labels.reshape(-1))


def shuffled(x, y, keep):
    order = torch.tensor([3, 4, 5, 0, 1, 2])
    return flat(repeating(x)[order], y[order])


def by_hand(x, y, keep):
    losses = -repeating(x).log_softmax(-1).gather(-1, y[..., None])[..., 0]
    return losses.masked_select(keep).mean()


BATCH_FIRST = {
    "padded": lambda x, y, keep: functional.cross_entropy(repeating(x)[keep], y[keep]),
    "ignored": lambda x, y, keep: flat(repeating(x), y.masked_fill(~keep, -100)),
    "turned inside": lambda x, y, keep: flat(repeating(x.T), y.T),
    "classes second": lambda x, y, keep: functional.cross_entropy(repeating(x).mT, y),
    "shuffled": shuffled,
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", BATCH_FIRST)
def test_the_terms_of_a_loss_are_followed_to_their_sample(name, tmp_path):
    text, found = explained(BATCH_FIRST[name], tokens_and_labels(), tmp_path)
    assert "sample 2 of the 6 in x carries 100% of the loss" in text
    assert [each["sample"] for each in found["samples"]] == [GARBAGE]


@pytest.mark.parametrize("moved", [lambda x: x.roll(1, 0), lambda x: x.rot90(2)])
def test_no_sample_is_named_past_an_op_that_hides_the_order(moved, tmp_path):
    def step(x, y, keep):
        return flat(moved(repeating(x)), moved(y))

    text, found = explained(step, tokens_and_labels(), tmp_path)
    assert "could not be split by sample" in text and found["samples"] is None


def test_no_sample_is_named_in_a_micro_batch_that_did_not_leap(tmp_path):
    facts = {"spike": Spike((), 1000.0), "micro_batch": (4, 4)}
    text, found = explained(BATCH_FIRST["padded"], tokens_and_labels(), tmp_path, **facts)
    assert "a micro-batch that was not kept" in text and found["samples"] is None


def time_first():
    return [each.T.contiguous() for each in tokens_and_labels()[:2]]


def test_a_batch_that_may_be_time_first_is_given_by_its_column(tmp_path):
    text, found = explained(lambda x, y: flat(repeating(x), y), time_first(), tmp_path)
    assert "x[:, 2] carries 100% of the loss: sample 2 if the batch is time-first" in text
    assert found["samples"] is None and found["columns"][0]["column"] == GARBAGE


def test_the_reported_axis_counts_the_samples(tmp_path):
    batch = {"x:0": 1, "y:0": 1}
    text, _ = explained(lambda x, y: flat(repeating(x), y), time_first(), tmp_path, batch=batch)
    assert "sample 2 of the 6 in x carries" in text


@pytest.mark.parametrize("needs_weights", [False, True])
def test_attention_shows_that_a_batch_is_time_first(needs_weights, tmp_path):
    attention = nn.MultiheadAttention(WORDS, 2)

    def step(x, y):
        hidden = repeating(x)
        return flat(hidden + 0.01 * attention(*[hidden] * 3, need_weights=needs_weights)[0], y)

    assert "sample 2 of the 6 in x carries" in explained(step, time_first(), tmp_path)[0]


def test_a_recurrent_layer_shows_that_a_batch_is_time_first(tmp_path):
    lstm, x = nn.LSTM(3, 3), torch.ones(STEPS, SAMPLES, 3)
    x[:, GARBAGE] = 50
    text, _ = explained(lambda x: (lstm(x)[0] - x).square().mean(), [x], tmp_path)
    assert "sample 2 of the 6 in x carries" in text


def test_the_labels_show_that_a_batch_is_time_first():
    x = torch.ones(STEPS, SAMPLES, 3)
    x[7, 2, 0] = 0
    error = fault(lambda x, y: x.log().sum((0, 2)) * y, x, torch.ones(SAMPLES))
    assert error.details["cause"].endswith("in sample 2 of x")
