import sys
from types import ModuleType

import pytest

from jitcaffe.errors import ResourceError
from jitcaffe.opencv import load_cv2


@pytest.mark.parametrize("cv2", [None, ModuleType("cv2")], ids=["unloadable", "half uninstalled"])
def test_broken_opencv_error_gives_install_command(monkeypatch, cv2):
    monkeypatch.setitem(sys.modules, "cv2", cv2)
    with pytest.raises(ResourceError, match="pip install opencv-python-headless"):
        load_cv2()
