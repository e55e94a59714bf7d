"""The Data, HDF5Data, MemoryData and DummyData layers."""

import itertools
import threading

import h5py
import lmdb
import numpy as np
import pytest
from data_samples import build_data_net, generate_pixels, read_batches, write_datums, write_values
from numpy.testing import assert_allclose, assert_array_equal

import jitcaffe
from jitcaffe import ranks
from jitcaffe.data.transformer import Transformer
from jitcaffe.errors import DataError, DefinitionError, Error, ShapeError
from jitcaffe.formats import write_blob
from jitcaffe.io import array_to_datum
from jitcaffe.proto.caffe_pb2 import TransformationParameter

pytestmark = pytest.mark.usefixtures("change_working_directory")


@pytest.fixture
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def set_rank_one_of_three():
    ranks.set_solver_count(3)
    ranks.set_solver_rank(1)
    yield
    ranks.set_solver_count(1)
    ranks.set_solver_rank(0)


def build_database_net(batch=4, transform="", extra_settings="backend: LMDB", **options):
    settings = f'data_param {{ source: "db" batch_size: {batch} {extra_settings} }} transform_param {{ {transform} }}'
    return build_data_net("Data", settings, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("encoding", ["bytes", "floats", "png"])
@pytest.mark.parametrize("backend, side", [("lmdb", 5), ("leveldb", 5), ("lmdb", 300)])
def test_data_wraps_around(backend, side, encoding, dtype):
    images = generate_pixels(7, 3, side, side + 1)
    write_datums("db", images * 1.0 if encoding == "floats" else images, backend, ".png" if encoding == "png" else None)
    net = build_database_net(5, "scale: 0.5 mean_value: [1, 2, 3]", f"backend: {backend.upper()}", dtype=dtype)
    data, labels = read_batches(net, 3)
    assert_array_equal(labels, np.arange(15) % 7)
    assert_array_equal(data, ((images[np.arange(15) % 7] - [[[1]], [[2]], [[3]]]) / 2).astype(dtype), strict=True)


@pytest.mark.parametrize("phase", [jitcaffe.TRAIN, jitcaffe.TEST])
@pytest.mark.parametrize("batch", [1, 50])
@pytest.mark.parametrize("mirror", [False, True])
def test_mean_is_cropped_and_mirrored_with_image(phase, batch, mirror):
    image = generate_pixels(2, 4, 5)
    mean = np.random.default_rng(1).random((1, 2, 4, 5), np.float32)
    write_datums("db", [image])
    write_blob("mean", mean)
    jitcaffe.set_random_seed(0)
    net = build_database_net(batch, f'crop_size: 3 mean_file: "mean" mirror: {mirror}', phase=phase)
    corners = itertools.product(range(2), range(3)) if phase == jitcaffe.TRAIN else [(0, 1)]
    crops = [(image - mean[0])[:, top : top + 3, left : left + 3] for top, left in corners]
    expected = {crop[..., ::direction].tobytes() for crop in crops for direction in ((1, -1) if mirror else (1,))}
    assert {crop.tobytes() for crop in read_batches(net, 200 // batch)[0]} == expected


def test_seeded_batches_are_reproducible():
    write_datums("db", generate_pixels(9, 3, 80, 80), extension=".png")

    def read_seeded_batches(seed):
        jitcaffe.set_random_seed(seed)
        return read_batches(build_database_net(8, "crop_size: 7 mirror: true", "backend: LMDB rand_skip: 9"), 5)[
            0
        ].tobytes()

    assert read_seeded_batches(1) == read_seeded_batches(1) != read_seeded_batches(2)


def test_rand_skip_draws_start_offset():
    write_datums("db", generate_pixels(9, 1, 1, 1))
    jitcaffe.set_random_seed(0)
    assert {
        read_batches(build_database_net(1, extra_settings="backend: LMDB rand_skip: 3"))[1][0] for _ in range(30)
    } == {0, 1, 2}


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_ranks_shard_training_data_but_not_test_data(set_rank_one_of_three, backend):
    write_datums("db", generate_pixels(7, 1, 1, 1), backend)
    train, test = (build_database_net(extra_settings=f"backend: {backend.upper()}", phase=phase) for phase in (0, 1))
    assert (read_batches(train)[1].tolist(), read_batches(test)[1].tolist()) == ([1, 4, 0, 3], [0, 1, 2, 3])


def test_out_of_range_rank_is_rejected(set_rank_one_of_three):
    write_datums("db", generate_pixels(1, 1, 1, 1))
    ranks.set_solver_rank(3)
    with pytest.raises(DefinitionError, match="rank is 3"):
        build_database_net()


def test_force_encoded_color_decodes_three_channels():
    write_datums("db", generate_pixels(1, 1, 2, 2), extension=".png")
    assert build_database_net(extra_settings="backend: LMDB force_encoded_color: true").blobs["data"].shape == (
        4,
        3,
        2,
        2,
    )


def test_data_param_transform_fields_apply_only_to_v1_layers(tmp_path, caplog):
    write_datums("db", [np.full((1, 4, 4), 10, np.uint8)])
    settings = 'top: "data" data_param { source: "db" backend: LMDB batch_size: 1 scale: 0.5 crop_size: 2 }'
    (tmp_path / "old").write_text(f"layers {{ type: DATA {settings} }}")
    (tmp_path / "new").write_text(f'layer {{ type: "Data" {settings} }}')
    assert_array_equal(jitcaffe.Net("old", jitcaffe.TEST).forward()["data"], np.full((1, 1, 2, 2), 5))
    assert_array_equal(jitcaffe.Net("new", jitcaffe.TEST).forward()["data"], np.full((1, 1, 4, 4), 10))
    assert "ignores scale in data_param" in caplog.text


def test_image_sizes_must_match_within_batch_unless_cropped():
    write_datums("db", [generate_pixels(1, 3, 4), generate_pixels(1, 5, 6)])
    net = build_database_net(1)
    assert [net.forward()["data"].shape[2:] for _ in range(3)] == [(3, 4), (5, 6), (3, 4)]
    assert_array_equal(
        build_database_net(2, "crop_size: 3", phase=1).forward()["data"][1], generate_pixels(1, 5, 6)[:, 1:4, 1:4]
    )
    with pytest.raises(ShapeError, match="record '00000001' of the LMDB db.*first image"):
        build_database_net(2).forward()


@pytest.mark.parametrize("side", [2, 400])
def test_invalid_record_raises_in_batch_order(side):
    write_values("db", [array_to_datum(generate_pixels(1, side, side)).SerializeToString(), b"\xff"])
    net = build_database_net(1)
    net.forward()
    with pytest.raises(DataError, match="source.*record '00000001' of the LMDB db"):
        net.forward()


def test_deleting_net_stops_loader_thread_and_closes_database():
    write_datums("db", generate_pixels(3, 1, 400, 400))
    before = set(threading.enumerate())
    net = build_database_net()
    net.forward()
    (loader,) = (thread for thread in set(threading.enumerate()) - before if "loader" in thread.name)
    del net
    assert not loader.is_alive()
    with lmdb.open("db") as environment:
        assert environment.stat()["entries"] == 3


@pytest.mark.parametrize(
    "batch, transform, cause",
    [
        (0, "", "needs a batch_size"),
        (1, "crop_size: 5", "crop_size is 5, but the image is only 4 x 6"),
        (1, "mean_value: [1, 2]", "2 mean_values"),
        (1, 'mean_file: "mean"', r"the mean in mean has \(3, 4, 4\)"),
        (1, 'mean_file: "absent"', "absent"),
        (1, 'mean_file: "mean" mean_value: 1', "both"),
        (1, "force_color: true force_gray: true", "both"),
    ],
)
def test_invalid_data_layer_definition_raises(batch, transform, cause):
    write_datums("db", generate_pixels(1, 3, 4, 6))
    write_blob("mean", np.zeros((1, 3, 4, 4), np.float32))
    with pytest.raises(Error, match=cause):
        build_database_net(batch, transform)


def build_hdf5_net(*files, batch=4, extra_settings="", **options):
    for index, datasets in enumerate(files):
        with h5py.File(f"{index}.h5", "w") as root:
            root.update(datasets)
    with open("list", "w") as list_file:
        list_file.writelines(f"{index}.h5\n" for index in range(len(files)))
    return build_data_net(
        "HDF5Data", f'hdf5_data_param {{ source: "list" batch_size: {batch} {extra_settings} }}', **options
    )


def create_rows(start, stop):
    return {"data": np.arange(start, stop)[:, np.newaxis] * [1.0, -1.0], "label": np.arange(start, stop)}


def test_hdf5_batches_span_files():
    data, labels = read_batches(build_hdf5_net(create_rows(0, 3), create_rows(3, 4), create_rows(4, 10)), 6)
    assert_array_equal(labels, np.arange(24) % 10)
    assert_array_equal(data, labels[:, np.newaxis] * [1, -1])


def test_hdf5_shuffle_yields_each_row_once_per_epoch():
    jitcaffe.set_random_seed(0)
    data, labels = read_batches(
        build_hdf5_net(create_rows(0, 7), create_rows(7, 12), extra_settings="shuffle: true"), 6
    )
    assert sorted(labels[:12]) == sorted(labels[12:]) == list(range(12))
    assert labels[:12].tolist() != labels[12:].tolist()
    assert_array_equal(data[:, 0], labels)


def test_hdf5_rows_are_sharded_by_rank(set_rank_one_of_three):
    assert_array_equal(
        read_batches(build_hdf5_net(create_rows(0, 1), create_rows(1, 2), create_rows(2, 7)), 3)[1],
        np.arange(1, 36, 3) % 7,
    )


@pytest.mark.parametrize(
    "datasets, cause",
    [
        ({"data": np.zeros((2, 2)), "labels": [0, 1]}, "1.h5: .*did you mean 'labels'"),
        ({"data": np.zeros((2, 2)), "label": [0]}, "1.h5: 'label' has 1 rows"),
        ({"data": np.zeros((2, 2)), "label": [b"a", b"b"]}, "1.h5: .*not numbers"),
        ({"data": np.zeros((0, 2)), "label": []}, "1.h5: 'data' has no rows"),
        ({"data": np.zeros((2, 3)), "label": [0, 1]}, r"\(3,\) in 1.h5"),
    ],
)
def test_invalid_hdf5_file_raises(datasets, cause):
    with pytest.raises(Error, match=cause):
        build_hdf5_net(create_rows(0, 2), datasets).forward()


def build_memory_net():
    return build_data_net("MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 }")


def test_memory_data_references_input_arrays():
    net = build_memory_net()
    data = generate_pixels(4, 1, 2, 3) * 1.0
    net.set_input_arrays(data, np.arange(4))
    assert read_batches(net, 2)[1].ravel().tolist() == [0, 1, 2, 3]
    data *= 2
    del data
    assert_array_equal(read_batches(net, 2)[0], generate_pixels(4, 1, 2, 3) * 2.0)


@pytest.mark.parametrize(
    "shape, labels, cause",
    [((2, 1, 3, 2), 2, "rows of"), ((2, 1, 2, 3), 4, "one each"), ((3, 1, 2, 3), 3, "whole batches")],
)
def test_memory_data_validates_arrays(shape, labels, cause):
    net = build_memory_net()
    with pytest.raises(ShapeError, match=cause):
        net.set_input_arrays(np.zeros(shape), np.zeros(labels))
    with pytest.raises(DataError, match="set_input_arrays"):
        net.forward()


def test_dummy_data_refills_only_non_constant_tops():
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 3 }'
    net = build_data_net("DummyData", f"dummy_data_param {{ num: 2 channels: [5, 1] height: 1 width: 1 {fillers} }}")
    assert_allclose(net.blobs["label"].data, np.full((2, 1, 1, 1), 3))
    net.blobs["label"].data[...] = 7
    data, labels = read_batches(net, 2)
    assert data.shape == (4, 5, 1, 1) and np.unique(data).size == 20 and (labels == 7).all()


@pytest.mark.parametrize(
    "settings, cause", [("", "shape is specified 0"), ("num: 1", "channels"), ("num: 1 shape {}", "both")]
)
def test_invalid_dummy_data_definition_raises(settings, cause):
    with pytest.raises(DefinitionError, match=cause):
        build_data_net("DummyData", f"dummy_data_param {{ {settings} }}")


@pytest.mark.parametrize("seed", range(30))
def test_transformer_matches_numpy_on_any_shape_and_layout(seed):
    random = np.random.default_rng(seed)
    count, channels, height, width = shape = random.integers(1, [4, 4, 4 if seed % 4 < 2 else 30, 90])
    images = (
        generate_pixels(count, height, width, channels).transpose(0, 3, 1, 2) if seed % 2 else generate_pixels(*shape)
    )
    size = int(random.integers(min(height, width) + 1))
    param = TransformationParameter(scale=0.25, crop_size=size, mirror=bool(random.integers(2)))
    mean = random.integers(256, size=[(1, 1, 1), (channels, 1, 1), shape[1:]][seed % 3]).astype(np.float32)
    if seed % 3 == 2:
        write_blob("mean", mean)
        param.mean_file = "mean"
    else:
        param.mean_value.extend(mean.ravel())
    transformer = Transformer(param, False, np.dtype(np.float32))
    out = np.full((count, *transformer.output_shape(images.shape[1:])), np.nan, np.float32)
    transformer.apply(images, np.ones((count, 3), np.int64), out)
    top, left = (height - out.shape[2]) // 2, (width - out.shape[3]) // 2
    expected = ((images - mean) / 4)[..., top : height - top, left : width - left][..., : size or None, : size or None]
    assert_array_equal(out, expected[..., ::-1] if param.mirror else expected)
