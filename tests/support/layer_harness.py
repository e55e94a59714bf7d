"""Runs a layer case as a one-layer net, and op by op against the NumPy references."""

import numpy as np
from google.protobuf import text_format

from jitcaffe import set_random_seed
from jitcaffe.blob import Blob
from jitcaffe.devices import get_backend
from jitcaffe.lab.layer_harness import LayerHarness, fill_with_nan, write_in_layout
from jitcaffe.lab.op_cases import compute_reference_outputs
from jitcaffe.net import get_graph
from jitcaffe.plan.cache import PlanCache
from jitcaffe.plan.trace import LayerTrace
from jitcaffe.proto.caffe_pb2 import LayerParameter


def assert_close(actual, expected, tolerance, description):
    expected = np.asarray(expected, np.float64)
    assert actual.size == expected.size, f"{description} has shape {actual.shape}, not {expected.shape}"
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), 0, tolerance * largest, err_msg=description)


class CaseHarness(LayerHarness):
    """A one-layer net for a layer case."""

    def __init__(self, case, dtype=np.float64, is_channels_last=False, in_place=False):
        random = np.random.default_rng(0)
        super().__init__(
            text_format.Merge(case.params, LayerParameter(name="subject", type=case.type)),
            [values.draw(random) for values in case.bottoms],
            case.tops,
            phase=case.phase,
            dtype=dtype,
            in_place=in_place,
            is_channels_last=is_channels_last,
            draw_parameter=lambda shape: random.uniform(*case.parameter_range, shape),
            constant_bottoms=getattr(case, "constant_bottoms", ()),
            constant_tops=getattr(case, "constant_tops", ()),
            constant_parameters=getattr(case, "constant_parameters", ()),
        )
        self._is_data_shaped = getattr(case, "is_data_shaped", False)

    def check_ops(self, tolerance):
        """Run each of the layer's ops in isolation, and compare it with its reference.

        Returns the resulting values of the tops and the parameters, with None for a top that no op writes.
        """
        self.load(self.inputs)
        set_random_seed(1)  # as `forward` does
        op_calls = get_graph(self.net).nodes[-1].reshape().op_calls
        values = {blob.data_storage: array for blob, array in zip(self.input_blobs, self.inputs, strict=True)}
        for op_call in op_calls:
            inputs = {
                name: values.get(blob.data_storage, blob.read()).ravel()[: blob.count].reshape(op_call.shapes[name])
                for name, blob in op_call.select_operands(op_call.op.inputs).items()
            }
            outputs = self._run_isolated(op_call, inputs)
            if op_call.op.forward.is_pure:
                for name, expected in compute_reference_outputs(op_call.op, inputs, op_call.attributes).items():
                    if name in outputs:
                        assert_close(outputs[name], expected, tolerance, f"{name} of {op_call.op}")
            values.update({op_call.blobs[name].data_storage: array for name, array in outputs.items()})
        if self._is_data_shaped:
            rows = [row for array, count in zip(*outputs.values(), strict=True) for row in array[: int(count)]]
            return self.layer.format_detections(np.array(rows), len(outputs["counts"]))[: len(self.tops)]
        return [values.get(blob.data_storage) for blob in (*self.tops, *self.layer.blobs)]

    def _run_isolated(self, op_call, inputs):
        blobs = {name: Blob(shape, self.dtype) for name, shape in op_call.shapes.items()}
        outputs = {name: blob for name, blob in blobs.items() if name not in inputs}
        for name, blob in blobs.items():
            fill_with_nan(blob.data_storage)
            if name in inputs:
                write_in_layout(blob.data_storage, inputs[name], self.is_channels_last)
        bottoms = [blobs[name] for name in inputs]
        trace = LayerTrace(bottoms, list(outputs.values()), (), "op", [op_call._replace(blobs=blobs)])
        PlanCache(self.dtype, is_training=True).plan(get_backend(), [trace]).get_forward_program()()
        return {name: blob.read().copy() for name, blob in outputs.items()}
