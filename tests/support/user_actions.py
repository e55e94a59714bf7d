"""Random user actions on a training net and a test net. Each action yields the arrays that the user can read."""

import tempfile
from functools import partial
from unittest import mock

import numpy as np
from random_nets import create_random_net

import jitcaffe
from jitcaffe.net import get_executor
from jitcaffe.proto.caffe_pb2 import SolverParameter


class ActionRunner:
    """Applies actions to a random net and its solver. Instances with the same `seed` make the same random choices."""

    def __init__(self, seed, optimise):
        self.random = np.random.default_rng(seed)
        self.definition = create_random_net(self.random)
        self.held_views = []
        settings = SolverParameter(base_lr=0.05, lr_policy="fixed", momentum=0.5, clip_gradients=1, random_seed=seed)
        settings.iter_size = self.choose([1, 1, 2])
        settings.net_param.CopyFrom(self.definition)
        make_net = partial(jitcaffe.Net, optimise=optimise)
        with mock.patch("jitcaffe.solvers.definition.Net", make_net):
            self.solver = jitcaffe.get_solver(settings, dtype=np.float64)
        self.nets = self.solver.net, make_net(self.definition, jitcaffe.TEST, dtype=np.float64)
        for net in self.nets:
            self.write_input(net)
            for statistic in (blob for layer in net.layers if layer.type == "BatchNorm" for blob in layer.blobs):
                statistic.write(self.random.uniform(0.5, 1.5, statistic.shape))

    def run_action(self, action, net, seed):
        self.random = np.random.default_rng(seed)
        jitcaffe.set_random_seed(seed)
        return [(name, np.array(values)) for name, values in getattr(self, action)(self.nets[net]) or ()]

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def _list_blobs(self, net):
        parameters = {f"{name}[{i}]": blob for name, blobs in net.params.items() for i, blob in enumerate(blobs)}
        return [*net.blobs.items(), *parameters.items()]

    def _draw_layer_range(self, net):
        return [net._layer_names[index] for index in sorted(self.random.integers(len(net.layers), size=2))]

    def _perturb_view(self, view):
        view *= self.random.uniform(0.8, 1.2, view.shape)  # variances stay positive

    def write_input(self, net):
        blob = net.blobs["data"]
        values = self.random.normal(size=blob.shape)
        if self.choose([True, False]):
            blob.write(values)
        else:
            blob.data[...] = values

    def forward(self, net):
        return net.forward().items()

    def forward_new_input(self, net):
        return net.forward(data=self.random.normal(size=net.blobs["data"].shape)).items()

    def backward(self, net):
        return net.backward().items()

    def partial_forward(self, net):
        start, end = self._draw_layer_range(net)
        return net.forward(start=start, end=self.choose([end, None])).items()

    def partial_backward(self, net):
        end, start = self._draw_layer_range(net)
        return net.backward(start=start, end=self.choose([end, None])).items()

    def step(self, net):
        self.solver.step(self.choose([1, 2]))

    def apply_update(self, net):
        self.solver.apply_update()

    def clear_diffs(self, net):
        net.clear_param_diffs()

    def share_weights(self, net):
        net.share_with(self.nets[net is self.nets[0]])

    def read_data(self, net):
        name, blob = self.choose(self._list_blobs(net))
        yield name, self.choose([blob.read, lambda: blob.data])()

    def read_diff(self, net):
        name, blob = self.choose(self._list_blobs(net))
        yield f"diff of {name}", self.choose([blob.read_diff, lambda: blob.diff])()

    def read_all_blobs(self, net):
        blobs = self._list_blobs(net)
        for index in self.random.permutation(2 * len(blobs)):
            name, blob = blobs[index // 2]
            yield (f"diff of {name}", blob.read_diff()) if index % 2 else (name, blob.read())

    def change_blob(self, net):
        _, blob = self.choose(self._list_blobs(net))
        self._perturb_view(getattr(blob, self.choose(["data", "data", "diff"])))

    def overwrite_blob(self, net):
        _, blob = self.choose(self._list_blobs(net))
        self.choose([blob.write, blob.write_diff])(self.random.uniform(0.1, 0.5, blob.shape))

    def change_weights(self, net):
        if net.params:
            self._perturb_view(self.choose(self.choose(list(net.params.values()))).data)

    def hold_view(self, net):
        (name, blob), side = self.choose(self._list_blobs(net)), self.choose(["data", "data", "diff"])
        self.held_views.append((f"held {side} of {name}", getattr(blob, side)))

    def read_held_views(self, net):
        return self.held_views

    def write_held_views(self, net):
        if self.held_views:
            self._perturb_view(self.choose(self.held_views)[1])

    def drop_held_views(self, net):
        del self.held_views[:1]

    def load_weights(self, net):
        with tempfile.TemporaryDirectory() as directory:
            self.nets[net is self.nets[0]].save(f"{directory}/weights")
            net.copy_from(f"{directory}/weights")

    def run_with_hook(self, net):
        """Run both passes with a hook that reads a blob between the layers."""
        (name, blob) = self.choose(self._list_blobs(net))
        observed = []
        event = self.choose(["after forward", "before backward"])

        def read_blob(index):
            observed.extend([(name, blob.read().copy()), (f"diff of {name}", blob.read_diff().copy())])

        get_executor(net).add_hook(event, read_blob)
        net.forward()
        net.backward()
        get_executor(net).remove_hook(event, read_blob)
        return observed

    def shrink(self, net):
        """Shrink the input, so that every blob keeps a prefix of its contents."""
        self.held_views.clear()
        blob = net.blobs["data"]
        blob.reshape(1, blob.channels, self.choose([5, blob.height]), 7)
        net.reshape()

    def reshape(self, net):
        """Reshape the input. Values beyond a shrunken blob's end are undefined, so drop the views and rewrite diffs."""
        self.held_views.clear()
        blob = net.blobs["data"]
        blob.reshape(self.choose([1, 2, 3]), blob.channels, self.choose([5, 12]), 7)
        outputs = (
            dict(self.forward_new_input(net)) if self.choose([True, False]) else self.write_input(net) or net.forward()
        )
        for net_blob in net.blobs.values():
            if net_blob.shape:
                net_blob.write_diff(0.125)
        return outputs.items()


_FREQUENCIES = {
    "write_input": 2,
    "forward": 4,
    "forward_new_input": 4,
    "backward": 4,
    "partial_forward": 2,
    "partial_backward": 2,
    "step": 4,
    "apply_update": 1,
    "clear_diffs": 1,
    "share_weights": 1,
    "read_data": 3,
    "read_diff": 3,
    "read_all_blobs": 0.3,
    "change_blob": 1,
    "overwrite_blob": 1,
    "change_weights": 2,
    "hold_view": 2,
    "read_held_views": 2,
    "write_held_views": 2,
    "drop_held_views": 1,
    "load_weights": 0.5,
    "run_with_hook": 0.5,
    "shrink": 0.5,
    "reshape": 1,
}


def generate_actions(seed, count):
    """Return `count` random actions and a final read of every blob, which comes last because it prevents elision."""
    random = np.random.default_rng([seed, 1])
    weights = np.array(list(_FREQUENCIES.values())) * random.exponential(size=len(_FREQUENCIES))
    names = random.choice(list(_FREQUENCIES), count, p=weights / weights.sum())
    nets = random.random(count) < random.choice([0.1, 0.5, 0.9])
    actions = [("forward", 0), ("forward", 1), *zip(names.tolist(), nets.tolist(), strict=True)]
    actions += [("read_held_views", 0), ("read_all_blobs", 0), ("read_all_blobs", 1)]
    return [(name, int(net), int(random.integers(2**31))) for name, net in actions]


def assert_optimised_matches_unoptimised(seed, actions):
    optimised, unoptimised = ActionRunner(seed, True), ActionRunner(seed, False)
    for index, action in enumerate(actions):
        for (name, actual), (_, expected) in zip(
            optimised.run_action(*action), unoptimised.run_action(*action), strict=True
        ):
            assert np.isfinite(expected).all(), f"{name} overflowed"
            tolerance = 1e-9 * max(1, np.abs(expected).max())
            error = np.abs(actual - expected).max()
            assert error <= tolerance, f"{name} is off by {error:g} after {actions[: index + 1]}"
