from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("numpy", "2.0.0"),  # The inverse from unique(axis=0) has another shape.
        ("torch", "2.5.1"),  # A file can run code despite weights_only.
    ],
)
def test_faulty_versions_cannot_be_installed(package, version):
    setup = ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    allowed = {need.name: need.specifier for need in map(Requirement, setup["options"]["install_requires"].split())}
    assert version not in allowed[package]
