import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
OURS = {canonicalize_name(each.name): each for each in map(Requirement, PROJECT["dependencies"])}
# Only the installed release's needs can be read, and the oldest that we allow may need less.
# TensorFlow 2.15 needs NumPy 1, and comes with an ml_dtypes that accepts it.
EXEMPT = {("ml-dtypes", "numpy")}


def floor(requirement):
    bounds = (each for each in requirement.specifier if each.operator in (">=", ">", "~=", "=="))
    return max((Version(each.version.removesuffix(".*")) for each in bounds), default=Version("0"))


@pytest.mark.parametrize("dependency", OURS)
def test_no_floor_of_ours_is_below_what_a_dependency_needs(dependency):
    for need in map(Requirement, requires(dependency) or ()):
        name = canonicalize_name(need.name)
        applies = need.marker is None or need.marker.evaluate({"extra": ""})
        if applies and name in OURS and (dependency, name) not in EXEMPT:
            assert floor(OURS[name]) >= floor(need), f"{dependency} needs {need}"
