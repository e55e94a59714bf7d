"""Training nets over every type of data layer. Their files go into the working directory."""

from pathlib import Path

import h5py
import numpy as np
from data_samples import generate_pixels, write_datums, write_images
from solver_samples import create_solver_definition

import jitcaffe

RECORD_COUNT = 24
AUGMENTATION = "transform_param { crop_size: 4 mirror: true scale: 0.004 }"
CLASSIFIER = f"""
layer {{ name: "dropout" type: "Dropout" bottom: "data" top: "dropped" }}
layer {{ name: "scores" type: "InnerProduct" bottom: "dropped" top: "scores"
         inner_product_param {{ num_output: {RECORD_COUNT} weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
"""
IMAGES = generate_pixels(RECORD_COUNT, 3, 6, 6)


def format_data_layer(layer_type, settings):
    return f'layer {{ name: "source" type: "{layer_type}" top: "data" top: "label" {settings} }}'


def create_database_layer(backend="LMDB", extension=None, batch_size=5):
    if not Path("db").exists():
        write_datums("db", IMAGES, backend, extension)
    settings = f'data_param {{ source: "db" backend: {backend} batch_size: {batch_size} rand_skip: 20 }}'
    return format_data_layer("Data", settings + AUGMENTATION)


def create_image_layer(batch_size=5):
    list_path = write_images(Path(), IMAGES)
    settings = f'image_data_param {{ source: "{list_path}" batch_size: {batch_size} shuffle: true rand_skip: 20 }}'
    return format_data_layer("ImageData", settings + AUGMENTATION)


def create_window_layer(batch_size=5):
    write_images(Path(), IMAGES[:1])
    windows = [f"{index + 1} {index % 2} {index % 3} 0 5 {2 + index % 4}" for index in range(12)]
    Path("windows.txt").write_text("\n".join(["# 0", "image 0.png", "3 6 6 12", *windows]))
    settings = f'window_data_param {{ source: "windows.txt" batch_size: {batch_size} scale: 0.004 }}'
    return format_data_layer("WindowData", settings + "transform_param { crop_size: 4 mirror: true }")


def create_hdf5_layer(batch_size=5):
    for index, labels in enumerate(np.split(np.arange(RECORD_COUNT), [3, 4, 15])):
        with h5py.File(f"{index}.h5", "w") as root:
            root.update(data=IMAGES[labels] / 256, label=labels)
    Path("files.txt").write_text("0.h5\n1.h5\n2.h5\n3.h5\n")
    settings = f'hdf5_data_param {{ source: "files.txt" batch_size: {batch_size} shuffle: true }}'
    return format_data_layer("HDF5Data", settings)


def create_memory_layer():
    return format_data_layer("MemoryData", "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 6 }")


def create_dummy_layer():
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 1 }'
    return format_data_layer(
        "DummyData", f"dummy_data_param {{ shape {{ dim: [2, 9] }} shape {{ dim: 2 }} {fillers} }}"
    )


def create_solver(data_layer, settings=""):
    solver = jitcaffe.get_solver(create_solver_definition(f"momentum: 0.9 {settings}", data_layer + CLASSIFIER))
    for net in solver.net, *solver.test_nets:
        if net.layers[0].type == "MemoryData":
            net.set_input_arrays(IMAGES / 256, np.arange(RECORD_COUNT))
    return solver


def read_labels(net, batch_count=1):
    return [int(label) for _ in range(batch_count) for label in net.forward(["label"])["label"].ravel()]
