import json
from pathlib import Path

import pytest


@pytest.fixture
def reference():
    """Reads a file of reference results that is kept beside the checkout, or skips."""

    def read(name):
        path = Path(__file__).parents[2] / "shared" / "reference" / name
        if not path.exists():
            pytest.skip(f"{name} is not available")
        return json.loads(path.read_text())

    return read
