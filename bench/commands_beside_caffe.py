"""Time each command from start to exit, in real Caffe and in jitcaffe, on a small input and on a large one.

    python bench/commands_beside_caffe.py /path/to/caffe/bin [-k mnist]

The exit status is 1 if jitcaffe is slower in any row.
"""

import argparse
import compileall
import contextlib
import functools
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nets
from google.protobuf import text_format
from workloads import datasets

import jitcaffe
from jitcaffe.data.digits import draw_digits
from jitcaffe.proto.caffe_pb2 import DataParameter, NetParameter, V1LayerParameter

RESIZE_FLAGS = "-resize_height 256 -resize_width 256"
EXTRACT_TEMPLATE = "extract_features {{weights:{0}}} {{model:{0}}} {1} out/db {2} lmdb"
# `{NAME:ARGUMENT...}` is the path of the input that `write_NAME` writes. All output goes into the directory `out`.
COMMANDS = {
    "train, LeNet, 10 steps": "train -solver {solver:lenet:10}",
    "train, LeNet, 300 steps": "train -solver {solver:lenet:300}",
    "test, LeNet, 10 batches": "test -model {model:lenet} -weights {weights:lenet} -iterations 10",
    "test, LeNet, 150 batches": "test -model {model:lenet} -weights {weights:lenet} -iterations 150",
    "test, AlexNet, 5 batches": "test -model {model:alexnet} -weights {weights:alexnet} -iterations 5",
    "time, LeNet, 50 passes": "time -model {model:lenet}",
    "time, AlexNet, 5 passes": "time -model {model:alexnet} -iterations 5",
    "time, AlexNet, 20 passes": "time -model {model:alexnet} -iterations 20",
    "extract_features, LeNet, 10 batches": EXTRACT_TEMPLATE.format("lenet", "InnerProduct1", 10),
    "extract_features, AlexNet, 5 batches": EXTRACT_TEMPLATE.format("alexnet", "InnerProduct2", 5),
    "convert_imageset, 10 photos": f"convert_imageset {RESIZE_FLAGS} ./ {{listing:10}} out/db",
    "convert_imageset, 1,000 photos": f"convert_imageset {RESIZE_FLAGS} ./ {{listing:1000}} out/db",
    "convert_imageset, 1,000 kept encoded": "convert_imageset -encoded ./ {listing:1000} out/db",
    "convert_mnist_data, 10,000": "convert_mnist_data {idx:10000}.images {idx:10000}.labels out/db",
    "convert_mnist_data, 60,000": "convert_mnist_data {idx:60000}.images {idx:60000}.labels out/db",
    "convert_cifar_data, 60,000": "convert_cifar_data {cifar} out lmdb",
    "compute_image_mean, MNIST": "compute_image_mean {database:60000:1:28} out/mean",
    "compute_image_mean, CIFAR-10": "compute_image_mean {database:50000:3:32} out/mean",
    "compute_image_mean, 2,000 photos": "compute_image_mean {database:2000:3:256} out/mean",
    "upgrade_net_proto_text, LeNet": "upgrade_net_proto_text {old_definition:lenet} out/net",
    "upgrade_net_proto_text, GoogLeNet": "upgrade_net_proto_text {old_definition:googlenet} out/net",
    "upgrade_net_proto_binary, LeNet": "upgrade_net_proto_binary {old_weights:lenet} out/net",
    "upgrade_net_proto_binary, AlexNet": "upgrade_net_proto_binary {old_weights:alexnet} out/net",
    "upgrade_solver_proto_text": "upgrade_solver_proto_text {solver:lenet:10} out/solver",
}


def write_model(path, name):
    """Write the net's definition, with a Data layer in place of its Input layers."""
    net = nets.create_definition(name, with_loss=True)
    channels, image_size, _ = nets.NETS[name][1]
    del net.layer[0]
    source = get_input_path(f"database:640:{channels}:{image_size}")
    batch_size = 64 if name == "lenet" else 16
    net.layer[0].Clear()
    net.layer[0].MergeFrom(type(net.layer[0])(name="data", type="Data", top=["data", "label"]))
    net.layer[0].data_param.MergeFrom(DataParameter(source=source, batch_size=batch_size, backend="LMDB"))
    net.layer[0].transform_param.scale = 1 / 256
    path.write_text(str(net))


def write_weights(path, name):
    nets.create_test_net(name).save(path)


def write_solver(path, name, steps):
    settings = 'base_lr: 0.001 momentum: 0.9 lr_policy: "fixed" display: 100 solver_mode: CPU solver_type: SGD'
    model_path = get_input_path(f"model:{name}")
    path.write_text(f'net: "{model_path}" max_iter: {steps} snapshot_prefix: "out/net" {settings}')


def write_database(path, count, channels, image_size):
    shape = int(count), int(channels), int(image_size), int(image_size)
    images = draw_digits(shape[0], datasets.rng)[0] if shape[1:] == (1, 28, 28) else datasets.generate_noise(*shape)
    datasets.write_arrays("new_lmdb", images)
    os.rename("new_lmdb", path)


def write_listing(path, count):
    jpeg_names = datasets.write_jpegs()
    path.write_text("".join(f"{jpeg_names[index % len(jpeg_names)]} 1\n" for index in range(int(count))))


def write_idx(path, count):
    images, labels = draw_digits(int(count), datasets.rng)
    Path(f"{path}.images").write_bytes(struct.pack(">4i", 2051, len(images), 28, 28) + images.tobytes())
    Path(f"{path}.labels").write_bytes(struct.pack(">2i", 2049, len(labels)) + bytes(labels.tolist()))


def write_cifar(path):
    path.mkdir()
    for name in *(f"data_batch_{number}" for number in range(1, 6)), "test_batch":
        rows = datasets.generate_noise(10000, 3073)
        rows[:, 0] %= 10
        rows.tofile(path / f"{name}.bin")


def convert_to_v1(net):
    v1_types = {v1_type.replace("_", ""): v1_type for v1_type in V1LayerParameter.LayerType.keys()}  # noqa: SIM118  (not a dict)
    v1_net = NetParameter()
    for layer in net.layer:
        if layer.type != "Input":
            settings = {field.name: value for field, value in layer.ListFields() if field.name != "phase"}
            v1_net.layers.add(**settings | {"type": v1_types[layer.type.upper()]})
    return v1_net


def write_old_definition(path, name):
    path.write_text(text_format.MessageToString(convert_to_v1(nets.create_definition(name))))


def write_old_weights(path, name):
    net = NetParameter.FromString(Path(get_input_path(f"weights:{name}")).read_bytes())
    path.write_bytes(convert_to_v1(net).SerializeToString())


@functools.cache
def get_input_path(specification):
    """Return the path of the input NAME:ARGUMENT..., which is written on first use."""
    input_name, *arguments = specification.split(":")
    path = Path(specification.replace(":", "-"))
    globals()[f"write_{input_name}"](path, *arguments)
    return str(path)


def time_command(command):
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()  # otherwise this command would wait for the previous one's writes
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOG_minloglevel": "0"})
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr[-600:]}")
    return time.perf_counter() - start


def compare_commands(caffe_directory, names, round_count):
    print(f"{'command':42}{'Caffe s':>10}{'jitcaffe s':>12}{'speed-up':>10}")
    passed = True
    for name in names:
        tool, *arguments = re.sub(r"{(.*?)}", lambda match: get_input_path(match[1]), COMMANDS[name]).split()
        caffe_program = (
            [caffe_directory / "caffe", tool] if tool in ("train", "test", "time") else [caffe_directory / tool]
        )
        commands = [*caffe_program, *arguments], [sys.executable, "-m", "jitcaffe", tool, *arguments]
        times = [[time_command(command) for command in commands] for _ in range(round_count)]
        caffe_time, jitcaffe_time = map(min, zip(*times, strict=True))
        print(f"{name:42}{caffe_time:10.3f}{jitcaffe_time:12.3f}{caffe_time / jitcaffe_time:10.2f}", flush=True)
        passed &= jitcaffe_time <= caffe_time
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the directory of real Caffe's programs")
    parser.add_argument("-k", action="append", metavar="TEXT", help="select rows by substring; may be repeated")
    parser.add_argument("--rounds", type=int, default=3, help="the minimum counts; the first may compile kernels")
    options = parser.parse_args()
    names = [name for name in COMMANDS if any(text in name for text in options.k or [""])]
    caffe_directory = options.directory.resolve()
    if not names:
        parser.error("no row matches -k")
    compileall.compile_dir(Path(jitcaffe.__file__).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        return 0 if compare_commands(caffe_directory, names, options.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
