"""`inspect`, `draw`, `plot`, `predict`, and a net in a notebook."""

import io
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from solver_samples import create_solver_definition

import jitcaffe
from jitcaffe import formats
from jitcaffe.cli import main
from jitcaffe.data.database import create_database
from jitcaffe.visualization.training_curves import Curve, read_curves

NET = """
name: "small"
input: "data" input_shape { dim: 2 dim: 3 dim: 8 dim: 8 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc" inner_product_param { num_output: 10 } }
"""
UNSUPPORTED = """
layer { name: "own" type: "Python" bottom: "fc" top: "own" python_param { module: "never_imported" layer: "Own" } }
layer { name: "after" type: "InnerProduct" bottom: "own" top: "after" inner_product_param { num_output: 7 } }
layer { name: "odd" type: "Oddity" bottom: "fc" top: "odd" }
"""
DETECTOR = """
input: "x" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
layer { name: "cell" type: "Pooling" bottom: "x" top: "cell" pooling_param { global_pooling: true } }
layer { name: "offsets" type: "InnerProduct" bottom: "cell" top: "offsets" inner_product_param { num_output: 4 } }
layer { name: "scores" type: "InnerProduct" bottom: "cell" top: "scores" inner_product_param { num_output: 2 } }
layer { name: "priors" type: "PriorBox" bottom: "cell" bottom: "x" top: "priors" prior_box_param { min_size: 4 } }
layer { name: "found" type: "DetectionOutput" bottom: "offsets" bottom: "scores" bottom: "priors" top: "found"
        detection_output_param { num_classes: 2 } }
"""
SPECIAL_NAME = r"""<b>&amp; "$x$" \N {a|b}"""
SPECIAL_NAME_NET = NET.replace('"conv"', '"{}"'.format(SPECIAL_NAME.replace("\\", "\\\\").replace('"', '\\"')))
CAFFE_LOG = """
I0101 10:00:00.1 7 solver.cpp:330] Iteration 0, Testing net (#0)
I0101 10:00:00.2 7 solver.cpp:397]     Test net output #0: accuracy = 0.1
I0101 10:00:00.2 7 solver.cpp:330] Iteration 0, Testing net (#1)
I0101 10:00:00.2 7 solver.cpp:397]     Test net output #0: by_class = 0.25
I0101 10:00:00.2 7 solver.cpp:397]     Test net output #1: by_class = 0.75
I0101 10:00:00.3 7 solver.cpp:218] Iteration 0 (-1.4e-45 iter/s, 0.5s/100 iters), loss = 2.5
I0101 10:00:00.3 7 sgd_solver.cpp:105] Iteration 0, lr = 0.01
I0101 10:00:01.3 7 solver.cpp:218] Iteration 100, loss = -nan
I0101 11:00:01.3 9 solver.cpp:218] Iteration 100 (98 iter/s, 1.0s/100 iters), loss = 1e-05
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("net.prototxt").write_text(NET)
    Path("never_imported.py").write_text("raise SystemExit('it was imported')")

    def command(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    return command


def find_row(table, name):
    return next(re.split(r"\s{2,}", line) for line in table.splitlines() if line.startswith(name + " "))


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_inspect_reports_net_shapes_and_costs(run_command):
    table = run_command("inspect net.prototxt")
    assert find_row(table, "conv") == ["conv", "Convolution", "conv", "2x4x6x6", "112", "15.6 k", "1.15 kB"]
    assert find_row(table, "relu") == ["relu", "ReLU", "conv", "2x4x6x6"]
    assert "small: 4 layers, 1,562 parameters (6.25 kB), 21.3 kFLOPs a forward pass, 2.77 kB of blobs" in table
    assert find_row(run_command("inspect net.prototxt -shape 1,3,4,5"), "conv")[3] == "1x4x2x3"
    assert "did you mean 'data'" in run_command("inspect net.prototxt -shape dat=1,3", 1)


def test_inspect_continues_after_unsupported_layers(run_command):
    Path("net.prototxt").write_text(NET + UNSUPPORTED)
    table = run_command("inspect net.prototxt")
    assert find_row(table, "after")[3] == "?"
    assert "at least 1,562 parameters" in table
    assert re.search(r"Layer 'own' \(Python\): .*never_imported.Own.*\nLayer 'odd' \(Oddity\): unknown layer", table)
    assert find_row(run_command("inspect net.prototxt -shape own=5,2"), "after")[3:5] == ["5x7", "21"]
    run_command("draw net.prototxt net.dot")
    assert Path("net.dot").read_text().count("#fecaca") == 2
    assert "never_imported" not in sys.modules


def test_inspect_reports_weight_statistics(run_command):
    net = jitcaffe.Net("net.prototxt", jitcaffe.TEST)
    net.params["conv"][0].data.flat[:2], net.params["fc"][1].data[0] = (-3, 0.5), np.nan
    net.save("weights")
    table = run_command("inspect weights")
    assert find_row(table, "conv") == ["conv", "4x3x3x3, 4", "112", "-3", "0.5"]
    assert table.endswith("2 layers, 1,562 parameters (6.25 kB)\nNaN or infinity in: fc\n")


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_inspect_reports_database_statistics(run_command, backend):
    with create_database("db", backend) as put:
        for index in range(5):
            image = np.full((1, 2, 3 + (index == 3)), index, np.uint8)
            put(b"key%d" % index, jitcaffe.io.array_to_datum(image, index % 2).SerializeToString())
    lines = run_command("inspect db -records 4").splitlines()
    assert lines[0].endswith("db: 5 records")
    assert lines[3:] == [
        "Values: bytes, from 0 to 3",
        "Shapes: 1x2x3 (3), 1x2x4 (1)",
        "Labels: 2, from 0 to 1: 0 (2), 1 (2)",
    ]


def test_html_repr_escapes_names(run_command):
    Path("net.prototxt").write_text(SPECIAL_NAME_NET)
    table = ElementTree.fromstring(jitcaffe.Net("net.prototxt", jitcaffe.TEST)._repr_html_())
    assert [cell.text for cell in table.findall("tbody/tr")[1]][:5] == [
        SPECIAL_NAME,
        "Convolution",
        SPECIAL_NAME,
        "2x4x6x6",
        "112",
    ]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_draw_renders_svg_and_png(run_command):
    Path("net.prototxt").write_text(SPECIAL_NAME_NET)
    run_command("draw net.prototxt net.svg")
    assert {SPECIAL_NAME, "Convolution 3x3", "relu", "2x4x6x6"} <= {text.strip() for text in read_svg_texts("net.svg")}
    run_command("draw net.prototxt net.png -rankdir LR")
    height, width, _ = cv2.imread("net.png").shape
    assert width > height


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_read_curves_parses_caffe_log(tmp_path, encoding, newline):
    (tmp_path / "log").write_text("\x1b[0m\0 café\n" + CAFFE_LOG, encoding, newline=newline)
    assert read_curves(tmp_path / "log") == {
        Curve("loss", "train"): {0: 2.5, 100: 1e-5},
        Curve("accuracy", "test"): {0: 0.1},
        Curve("by_class", "test 1"): {0: 0.5},
    }


def test_plot_draws_training_log(run_command, caplog):
    caplog.set_level("INFO", "jitcaffe")
    formats.write_text("solver.prototxt", create_solver_definition("max_iter: 4 display: 2"))
    run_command("train -solver solver.prototxt -log_dir .")
    assert list(read_curves("caffe.INFO")[Curve("loss", "train")])[:2] == [0, 2]
    Path("_$^$").write_text(CAFFE_LOG)
    run_command("plot caffe.INFO _$^$ -output curves.svg -blobs loss")
    drawn = re.findall("<!-- (.*) -->", Path("curves.svg").read_text())
    assert {"loss", "caffe.INFO: train", "_$^$: train"} <= set(drawn)
    assert "accuracy" not in drawn
    assert "no line reports a loss" in run_command("plot net.prototxt -output curves.png", 1)


def test_predict_prints_top_classes(run_command):
    means = 'layer { name: "p" type: "Pooling" bottom: "x" top: "y" pooling_param { pool: AVE global_pooling: true } }'
    Path("net.prototxt").write_text('input: "x" input_shape { dim: 9 dim: 3 dim: 4 dim: 4 }' + means)
    Path("labels").write_text("first\nsecond\nthird\n")
    cv2.imwrite("a.png", np.full((7, 5, 3), (10, 30, 20), np.uint8))
    np.save("mean.npy", np.ones((3, 6, 6)) * np.reshape([1, 2, 3], (3, 1, 1)))
    line = "predict -model net.prototxt a.png"
    assert run_command(f"{line} -top 2") == "a.png\t30.0000\t1\na.png\t20.0000\t2\n"
    for mean in "1,2,3", "mean.npy":
        fields = run_command(f"{line} -rgb -mean {mean} -scale 0.5 -labels labels").split()
        assert fields[1::3] + fields[2::3] == ["14.0000", "9.5000", "3.5000", "second", "first", "third"]
    assert "does not fit an input of 3 channels" in run_command(f"{line} -mean 1,2", 1)
    assert "names 1 classes" in run_command(f"{line} -labels never_imported.py", 1)
    assert "-output is for boxes" in run_command(f"{line} -output b.png", 1)


def test_names_outside_the_output_encoding_are_escaped(run_command, monkeypatch):
    Path("net.prototxt").write_text(NET.replace('name: "fc"', 'name: "café"'), "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["inspect", "net.prototxt"]) == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


def test_predict_prints_and_draws_boxes(run_command):
    Path("net.prototxt").write_text(DETECTOR)
    net = jitcaffe.Net("net.prototxt", jitcaffe.TEST)
    net.params["scores"][1].data[...] = 0.25, 0.75
    net.save("weights")
    cv2.imwrite("a.png", np.zeros((100, 200, 3), np.uint8))
    line = "predict -model net.prototxt -weights weights a.png"
    assert run_command(f"{line} -output boxes.png") == "a.png\t0.7500\t1\t50\t25\t150\t75\n"
    is_drawn = cv2.imread("boxes.png").any(2)
    assert is_drawn[25:76, [50, 150]].all() and is_drawn[75, 50:151].all() and not is_drawn[30:70, 55:145].any()
    assert run_command(f"{line} -threshold 0.8") == ""
    Path("labels").write_text("background\nface\n", "utf-16")
    assert run_command(f"{line} -labels labels").split("\t")[2] == "face"
    Path("labels").write_text("name\nbackground\nface\n")
    assert "names 3 classes, but the net has 2" in run_command(f"{line} -labels labels", 1)
    assert "would write over an image" in run_command(f"{line} -output .", 1)
    assert "must be a directory" in run_command(f"{line} boxes.png -output more.png", 1)


def test_inspect_skips_unknown_fork_fields(run_command, capsys):
    Path("net.prototxt").write_text(
        NET + 'layer { name: "odd" type: "Oddity" bottom: "fc" top: "y" odd_param { a: 1 } }'
    )
    assert main(["inspect", "net.prototxt"]) == 0
    table, log = capsys.readouterr()
    assert "Layer 'odd' (Oddity): unknown layer type" in table
    assert "no field 'odd_param'" in log
    assert "Oddity" in run_command("export -model net.prototxt -output net.onnx", 1)


def test_html_repr_follows_reshapes(run_command):
    net = jitcaffe.Net("net.prototxt", jitcaffe.TEST)
    tables = []
    for batch in 2, 5, 2, 5, 2:
        net.blobs["data"].reshape(batch, 3, 8, 8)
        net.reshape()
        tables.append(net._repr_html_())
    assert "21.3 kFLOPs" in tables[0] and "53.3 kFLOPs" in tables[1]
    assert tables[2:] == tables[:3]
