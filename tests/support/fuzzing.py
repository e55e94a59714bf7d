"""Seeded fuzzing of layers and files, with guard pages: each input gives a correct result or a `jitcaffe.Error`.

    PYTHONPATH=tests/cases python tests/support/fuzzing.py TARGET FIRST_SEED COUNT

Each seed is printed before it runs, since an out-of-bounds access kills the process.
"""

import contextlib
import dataclasses
import faulthandler
import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import guard_pages
import numpy as np
from data_samples import build_data_net, encode_image, generate_pixels, write_values
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from layer_cases import collect_cases
from layer_cases.case_types import create_uniform
from layer_harness import CaseHarness, assert_close

import jitcaffe
from jitcaffe.io import array_to_datum, datum_to_array
from jitcaffe.net import get_graph
from jitcaffe.proto.caffe_pb2 import Datum, LayerParameter, NetParameter

TIMEOUT_SECONDS = 240  # per seed, including compilation
EXTREMES = [-(2**31), -1, 255, 65536, 10**6, 2**31 - 1, 2**32 - 1]
CASES = collect_cases("CASES")

NET = """name: "sample" force_backward: true
layer { name: "in" type: "Input" top: "x" top: "label"
        input_param { shape { dim: 2 dim: 3 dim: 9 dim: 8 } shape { dim: 2 } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "conv"
        convolution_param { num_output: 6 kernel_size: 3 pad: 1 stride: 1 weight_filler { type: "xavier" } } }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { axis: 1 bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "join" type: "Concat" bottom: "conv" bottom: "x" top: "join" concat_param { axis: 1 } }
layer { name: "pool" type: "Pooling" bottom: "join" top: "pool" pooling_param { pool: AVE kernel_size: 3 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 5 weight_filler { type: "gaussian" std: 0.5 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""


def draw_edge_value(generator):
    return generator.choice(EXTREMES) if generator.random() < 0.2 else generator.randint(-1, 6)


def mutate_field(message, generator):
    field = generator.choice(
        [candidate for candidate in message.DESCRIPTOR.fields if not candidate.message_type] or [None]
    )
    if field is None:
        return
    if field.enum_type:
        value = generator.choice(field.enum_type.values).number
    elif field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        value = generator.choice([0, 0.25, 0.5, 1, 2])
    else:
        value = generator.random() < 0.5 if field.type == field.TYPE_BOOL else draw_edge_value(generator)
    with contextlib.suppress(TypeError, ValueError):  # the value is invalid for the field's type
        if not hasattr(values := getattr(message, field.name), "append"):
            setattr(message, field.name, value)
        else:
            values[:] = [*values[: generator.randint(0, len(values))], value]


def draw_mutated_case(generator):
    """Return a random layer case with some parameters and sizes mutated."""
    case = generator.choice(CASES)
    param = text_format.Parse(case.params, LayerParameter())
    bottoms = case.bottoms
    settings = [value for field, value in param.ListFields() if field.name.endswith("_param")]
    for _ in range(generator.randint(0, 2) if settings else 0):
        mutate_field(generator.choice(settings), generator)
    if bottoms and bottoms[0].shape and generator.random() < 0.6:
        old = generator.choice(bottoms[0].shape)
        new = generator.randint(0, 20)
        is_first_only = generator.random() < 0.2
        shapes = [
            [new if size == old else size for size in bottom.shape]
            for bottom in bottoms[: 1 if is_first_only else None]
        ]
        bottoms = [*map(_resize_values, bottoms, map(tuple, shapes)), *bottoms[len(shapes) :]]
    if bottoms and generator.random() < 0.1:  # such as labels out of range
        bottoms = [*bottoms[:-1], create_uniform(bottoms[-1].shape, -1e4, 1e4)]
    return dataclasses.replace(case, params=str(param), bottoms=bottoms)


def _resize_values(values, shape):
    return values._replace(shape=shape, draw=lambda random: np.resize(values.draw(random), shape))


def fuzz_layer(generator):
    """Check each op of a mutated layer against its reference, then run random operations on its net."""
    case = draw_mutated_case(generator)
    print("   ", case, flush=True)
    in_place = bool(case.bottoms and case.tops) and generator.random() < 0.15
    harness = CaseHarness(case, np.float32, generator.random() < 0.5, in_place)
    harness.forward()
    if _is_small(harness) and not in_place and all(np.abs(x).max(initial=0) < 50 for x in harness.inputs):
        harness.check_ops(1e-4 * case.slack)
    if case.has_gradient:
        harness.forward()
        harness.backward()
    run_random_operations(harness.net, generator)


def run_random_operations(net, generator):
    """Reshape and fill random blobs, run random layer ranges in either direction, and read every blob."""
    blobs = [*net.blobs.values(), *(blob for blobs in net.params.values() for blob in blobs)]
    for _ in range(4 if blobs else 0):
        blob = generator.choice(blobs)
        (first, last) = sorted(generator.choices(range(len(net.layers)), k=2))
        with contextlib.suppress(jitcaffe.Error):
            if generator.random() < 0.6:
                blob.reshape(
                    [max(0, n + generator.choice([-2, -1, 0, 0, 1])) for n in blob.shape[generator.random() < 0.1 :]]
                )
            if generator.random() < 0.6:
                blob.data[...] = generator.choice([0, 1, 1e6, -7, np.nan])
            net._forward(first, len(net.layers) - 1) if generator.random() < 0.5 else net._backward(last, 0)
    for blob in blobs:
        assert blob.read().shape == blob.read_diff().shape == blob.shape


def _is_small(harness):
    """Whether the references can check the layer: they are slow, and do not support empty blobs."""
    op_calls = get_graph(harness.net).nodes[-1].reshape().op_calls
    pads = [window.pad for op_call in op_calls for window in op_call.attributes.get("windows", ())]
    return all(0 < blob.count < 50_000 for blob in (*harness.input_blobs, *harness.tops)) and max(pads, default=0) < 100


def corrupt_bytes(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        offset = generator.randrange(min(len(content), generator.choice([40, len(content)])) + 1)
        content[offset : offset + generator.choice([0, 1, 1, 1, 4, len(content)])] = generator.randbytes(
            generator.choice([0, 1, 1, 1, 4])
        )
    return bytes(content)


def fuzz_prototxt(generator):
    """Compare the optimised and unoptimised nets of a mutated prototxt."""
    text = NET
    for _ in range(generator.choice([0, 1, 1, 2])):
        pattern = generator.choice(
            [r"(?<= )\d+", r"(?<= )\d+", r'(?<=top: )"\w+"|(?<=bottom: )"\w+"', r'(?<=type: )"\w+"']
        )
        matches = list(re.finditer(pattern, text))
        old = generator.choice(matches)
        new = str(draw_edge_value(generator)) if old[0].isdigit() else generator.choice(matches)[0]
        text = text[: old.start()] + new + text[old.end() :]
    Path("net.prototxt").write_bytes(
        corrupt_bytes(text.encode(), generator) if generator.random() < 0.2 else text.encode()
    )
    results = []
    for optimise in True, False:
        jitcaffe.set_random_seed(0)
        net = jitcaffe.Net("net.prototxt", jitcaffe.TRAIN, optimise=optimise)
        for name in net.inputs[:1]:
            net.blobs[name].write(np.random.default_rng(0).uniform(0, 1, net.blobs[name].shape))
        results.append([np.array(x) for x in (*net.forward().values(), *net.backward().values())])
        run_random_operations(net, random.Random(generator.random()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-3, "an output or a gradient")


def fuzz_caffemodel(generator):
    """Compare the weights loaded from a corrupted file with those that protobuf parses."""
    net = jitcaffe.Net(text_format.Parse(NET, NetParameter()), jitcaffe.TEST)
    is_hdf5 = generator.random() < 0.2
    (net.save_hdf5 if is_hdf5 else net.save)("weights")
    Path("weights").write_bytes(content := corrupt_bytes(Path("weights").read_bytes(), generator))
    blobs = [blob for blobs in net.params.values() for blob in blobs]
    before = [blob.read().tobytes() for blob in blobs]
    net.copy_from("weights")
    net.forward()
    try:
        layers = [] if is_hdf5 else NetParameter.FromString(content).layer
    except DecodeError:  # in a layer parameter, which the weight reader skips
        for blob, old in zip(blobs, before, strict=True):
            assert blob.read().tobytes() == old or blob.read().tobytes() in content
        return
    for stored in layers:
        for blob, proto in zip(net.params.get(stored.name, ()), stored.blobs, strict=False):
            np.testing.assert_array_equal(blob.read().ravel(), proto.data)


def fuzz_datum(generator):
    """Compare a Data layer's output with the contents of a mutated record."""
    image = generate_pixels(3, 6, 5)
    valid = generator.choice(
        [array_to_datum(image, 1), array_to_datum(image / 2, 1), Datum(data=encode_image(image), encoded=True)]
    )
    mutated = Datum.FromString(valid.SerializeToString())
    mutate_field(mutated, generator)
    record = (
        mutated.SerializeToString() if generator.random() < 0.5 else corrupt_bytes(valid.SerializeToString(), generator)
    )
    records = generator.sample([record, valid.SerializeToString()], 2)
    write_values("db", records)
    crop = generator.choice([0, 0, 5, 7])
    source = f'data_param {{ source: "db" backend: LMDB batch_size: 2 prefetch: {abs(draw_edge_value(generator))} }}'
    outputs = build_data_net("Data", f"{source} transform_param {{ crop_size: {crop} }}", jitcaffe.TEST).forward()
    for data, label, stored in zip(outputs["data"], outputs["label"], map(Datum.FromString, records), strict=True):
        assert label == np.float32(stored.label)
        if not stored.encoded and not crop:
            np.testing.assert_array_equal(data, datum_to_array(stored))


def overrun_blob(generator):
    """Read out of bounds on purpose, to test the guard pages: the blob's count exceeds its capacity by one."""
    harness = CaseHarness(next(case for case in CASES if case.type == "ReLU"), np.float32)
    blob = harness.bottoms[0]
    blob.shape, blob.count = (blob.count + 1,), blob.count + 1
    harness.net.forward()


TARGETS = {
    "layer": fuzz_layer,
    "prototxt": fuzz_prototxt,
    "caffemodel": fuzz_caffemodel,
    "datum": fuzz_datum,
    "overrun": overrun_blob,
}


def main(target_name, first, count):
    guard_pages.install_guard_pages()
    faulthandler.enable()
    jitcaffe.init_log(2)
    outcomes = Counter(passed=0, rejected=0, failed=0)
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        guard_pages.is_start_guarded = seed % 4 == 3
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), np.errstate(all="ignore"):
            try:
                TARGETS[target_name](random.Random(seed))
                outcomes["passed"] += 1
            except jitcaffe.Error:
                outcomes["rejected"] += 1
            except Exception:
                print(f"FAILED seed {seed}\n{traceback.format_exc(-4)}", flush=True)
                outcomes["failed"] += 1
    print(", ".join(f"{outcome_count} {name}" for name, outcome_count in outcomes.items()))
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
