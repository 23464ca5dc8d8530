"""The contract suite must fail for an adapter that leaves something out."""

import pytest

from graphdbg.backends.mini import capture, describe
from graphdbg.model.graph import Node
from tests.backends import test_training_contract as contract
from tests.backends.kits import TRAINING_KITS

KIT = TRAINING_KITS["mini"]


def test_without_gradient_links(monkeypatch, tmp_path):
    monkeypatch.setattr(describe, "Node", lambda **fields: Node(**{**fields, "forward": None}))
    with pytest.raises(AssertionError):
        contract.test_a_bad_gradient_is_blamed_on_its_forward_line_in_its_own_run(
            KIT, "guard", tmp_path
        )


def test_without_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(describe, "Node", lambda **fields: Node(**{**fields, "writes": ()}))
    with pytest.raises(AssertionError):
        contract.test_a_run_holds_the_weights_before_and_after_its_update(KIT, tmp_path)


def test_without_a_check_of_the_state(monkeypatch, tmp_path):
    monkeypatch.setattr(capture._Log, "suspects", lambda log: [])
    with pytest.raises(pytest.fail.Exception):
        contract.test_a_bad_gradient_is_blamed_on_its_forward_line_in_its_own_run(
            KIT, "guard", tmp_path
        )


def test_without_replay(monkeypatch, capsys):
    monkeypatch.setattr(capture._Log, "replay", lambda log, replaced: log.run(thorough=True))
    with pytest.raises(AssertionError):
        contract.test_a_replay_draws_the_same_numbers_and_leaves_no_trace(KIT, capsys)


def test_with_each_call_made_twice(monkeypatch, tmp_path, capsys):
    once = capture._Execution.run
    monkeypatch.setattr(capture._Execution, "run", lambda call: once(call) and once(call))
    with pytest.raises(AssertionError):
        contract.test_training_is_unchanged_and_each_effect_happens_once(
            KIT, "guard", tmp_path, capsys
        )
