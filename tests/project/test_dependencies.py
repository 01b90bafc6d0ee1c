"""What `pyproject.toml` asks for, checked against installed metadata and with no network."""

import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def expanded(lines):
    """These requirements, and those that they bring through our extras and numba-cuda's."""
    for requirement in map(Requirement, lines):
        yield requirement
        for extra in requirement.extras:
            if requirement.name == "numbaconv":
                yield from expanded(EXTRAS[extra])
            elif requirement.name == "numba-cuda":
                brought = map(Requirement, requires("numba-cuda"))
                yield from (each for each in brought if f'extra == "{extra}"' in str(each.marker))


@pytest.mark.parametrize("other", ["emulator", "notebooks"])
@pytest.mark.parametrize(("gpu", "version"), [("cuda12", "12.9.2"), ("cuda13", "13.0.3")])
def test_one_version_of_nvidias_packages_suits_both_extras(gpu, version, other):
    pytest.importorskip("numba_cuda")
    shared = "cuda-bindings", "cuda-toolkit"
    wanted = [each for each in expanded(EXTRAS[gpu] + EXTRAS[other]) if each.name in shared]
    assert wanted
    assert [str(each) for each in wanted if version not in each.specifier] == []


def test_numpy_is_new_enough_for_cupys_bfloat16():
    (numpy,) = (each for each in expanded(PROJECT["dependencies"]) if each.name == "numpy")
    assert [*numpy.specifier.filter(["2.1.1", "2.1.2"])] == ["2.1.2"]
