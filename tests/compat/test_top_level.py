"""pycaffe's top-level names, and their lazy imports."""

import sys
import types

import pytest
from fresh_process import capture_output_lines

import jitcaffe
from jitcaffe import errors, timer
from jitcaffe.cli import COMMANDS
from jitcaffe.errors import ResourceError


def test_import_loads_no_kernels_threads_or_optional_packages():
    script = """
import sys, threading
from caffe import *
from jitcaffe.kernels.cpu.runtime import jit
optional_modules = {"cv2", "h5py", "lmdb", "tqdm", "pydot", "plyvel_next"}
print(jit._engines, threading.active_count(), optional_modules & set(sys.modules))
"""
    assert capture_output_lines(script) == ["[] 1 set()"]


@pytest.mark.parametrize(
    "script, unneeded",
    [
        ("import caffe, caffe.cli", "numpy"),
        ("import caffe; caffe.io, caffe.NetSpec, caffe.TEST", "numba"),
        ("import caffe; caffe.Net, caffe.SGDSolver", "jitcaffe.lab"),
        ("import caffe; caffe.Net, caffe.layer_type_list()", "jitcaffe.data.batches"),
        ("import caffe; caffe.Net", "jitcaffe.tables"),
        *(
            (f"import jitcaffe.cli.{name}", "numpy")
            for name in COMMANDS
            if name.startswith("upgrade") or "_data" in name
        ),
        *((f"import jitcaffe.cli.{name}", "numba") for name in COMMANDS if name.startswith(("convert", "compute"))),
    ],
)
def test_unused_modules_are_not_imported(script, unneeded):
    assert capture_output_lines(f"{script}; import sys; print('{unneeded}' in sys.modules)") == ["False"]


def test_lazily_imported_layer_type_cannot_be_replaced():
    script = """import jitcaffe
try:
    jitcaffe.register_layer("Data")(jitcaffe.Layer)
except jitcaffe.Error as error:
    print(error)
"""
    assert capture_output_lines(script) == ["layer type 'Data' is already registered"]


def test_lazy_attributes_resolve_before_first_access():
    script = """
import pickle, caffe
from concurrent.futures import ThreadPoolExecutor
assert {"Net", "io", "layers", "__version__"} <= set(dir(caffe)) and not hasattr(caffe, "nothing")
names = ["Net", "Layer", "Blob", "SGDSolver", "Classifier", "check"]
for value in ThreadPoolExecutor(len(names)).map(lambda name: getattr(caffe, name), names):
    print(pickle.loads(pickle.dumps(value)).__name__)
from caffe import *
print(Net is caffe.Net, io is caffe.io, TEST)
"""
    assert capture_output_lines(script) == ["Net", "Layer", "Blob", "SGDSolver", "Classifier", "check", "True True 1"]


def test_logging_obeys_init_log_and_defers_to_user_handlers():
    script = """
import logging, caffe
caffe.log("100% shown")
caffe.set_mode_gpu(); caffe.set_device(0); caffe.set_mode_gpu()
caffe.init_log(1); caffe.log("below the level")
caffe.init_log(0, False); caffe.log("not on stderr")
caffe.init_log(0); logging.basicConfig(format="mine: %(message)s"); caffe.log("once")
"""
    info_line, warning, user_handler_line = capture_output_lines(script, JITCAFFE_CPU_ONLY="1")
    assert info_line.startswith("I") and info_line.endswith("<string>:3] 100% shown")
    assert warning.startswith("W") and warning.endswith("running on the CPU: JITCAFFE_CPU_ONLY is set")
    assert user_handler_line == "mine: once"


def test_submodules_export_same_objects():
    for module in jitcaffe._caffe, jitcaffe.pycaffe:
        assert (module.Net, module.AdamSolver, module.Timer) == (jitcaffe.Net, jitcaffe.AdamSolver, jitcaffe.Timer)


def test_nccl_without_nccl4py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nccl.core", None)
    assert not jitcaffe.has_nccl()
    with pytest.raises(ResourceError, match=r"jitcaffe\[nccl\]"):
        jitcaffe.NCCL.new_uid()


def test_reading_timer_stops_it(monkeypatch):
    monkeypatch.setattr(timer.time, "perf_counter", iter([1.0, 1.25]).__next__)
    stopwatch = jitcaffe.Timer()
    assert stopwatch.ms == 0
    stopwatch.start()
    stopwatch.start()
    assert stopwatch.ms == stopwatch.ms == 250
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("version", "module", "needs_older_python"),
    [((3, 14, 0), "h5py", False), ((3, 15, 0), "h5py", True), ((3, 15, 0), "pydot", False)],
)
def test_missing_extra_error_gives_install_command(monkeypatch, version, module, needs_older_python):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(errors, "sys", types.SimpleNamespace(version_info=version))
    with pytest.raises(ResourceError, match=rf"saving needs {module}.*pip install 'jitcaffe\[x\]'") as raised:
        errors.import_optional(module, "saving", "x")
    assert ("use Python 3.14" in str(raised.value)) == needs_older_python
