"""OpenCV, imported on first use: it is slow to load, and nets that read no images never need it."""

from types import ModuleType

from jitcaffe.errors import ResourceError

# Both packages install into the cv2 directory, so both must be uninstalled first.
_REINSTALL_COMMAND = "pip uninstall -y opencv-python opencv-python-headless && pip install opencv-python-headless"


def load_cv2() -> ModuleType:
    try:
        import cv2
    except ImportError as error:
        raise ResourceError(
            f"images need OpenCV, which cannot load ({error}). "
            f"This build needs no system libraries: {_REINSTALL_COMMAND}"
        ) from error
    if not hasattr(cv2, "imread"):
        raise ResourceError(f"images need OpenCV, but its installation is incomplete: {_REINSTALL_COMMAND}")
    return cv2
