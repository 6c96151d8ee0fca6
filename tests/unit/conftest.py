import pytest
from torch._subclasses import FakeTensorMode

from xpcompile._core.util import compat


@pytest.fixture
def fake_mode(monkeypatch):
    """What ``torch.compile`` provides to its backend."""
    mode = FakeTensorMode()
    monkeypatch.setattr(compat, "detect_fake_mode", lambda: mode)
    return mode
