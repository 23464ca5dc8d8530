import re

import pytest

from docs import commands
from tests.support import ROOT


def test_the_command_reference_is_current():
    assert commands.PAGE.read_text("utf-8") == commands.manual(), "run python -m docs.commands"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
