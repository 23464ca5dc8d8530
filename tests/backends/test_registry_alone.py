"""The registry, with no framework imported."""

import pytest

from graphdbg.backends.registry import translation_for
from graphdbg.model.graph import Node
from tests.support import python


@pytest.mark.twice
def test_the_list_of_adapters_imports_no_framework():
    program = """
import sys
from graphdbg.backends.registry import adapters
print(len(adapters()), [each.module for each in adapters() if each.module in sys.modules])"""
    assert python("-c", program).stdout == "5 []\n"


@pytest.mark.twice
def test_the_ops_of_a_later_releases_framework_are_unknown():
    translation = translation_for("later")
    assert translation.framework == "later"
    assert translation.meaning_of(Node("a", "Log", ("b:0",))).op.name == "unknown"
