"""The PyTorch engine of the comparison in `on_gpu.py`: a module with the same definition and the same weights."""

import copy

import torch
from gpu_comparison import SOLVER_SETTINGS, generate_batch, generate_parameters, measure_seconds, sample_gradient
from torch import nn

LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def _create_module(layer):
    """Return the module for `layer`. Only the layer types and settings that `nets.py` uses are supported."""
    shapes = layer["shapes"]
    match layer["type"]:
        case "Convolution":
            param, (out_channels, in_channels, *kernel_size) = layer["convolution_param"], shapes[0]
            groups, stride, pad = param.get("group", 1), param["stride"][0], param["pad"][0]
            return nn.Conv2d(
                in_channels * groups, out_channels, kernel_size, stride, pad, groups=groups, bias=len(shapes) > 1
            )
        case "InnerProduct":
            return nn.Sequential(nn.Flatten(), nn.Linear(*reversed(shapes[0])))
        case "Pooling" if layer["pooling_param"].get("global_pooling"):
            return nn.AdaptiveAvgPool2d(1)
        case "Pooling":
            param = layer["pooling_param"]
            return nn.MaxPool2d(param["kernel_size"], param["stride"], param["pad"], ceil_mode=True)
        case "LRN":
            return nn.LocalResponseNorm(*(layer["lrn_param"][name] for name in ("local_size", "alpha", "beta")))
        case "Scale":  # one module for it and the preceding BatchNorm, as is usual in PyTorch
            return nn.BatchNorm2d(shapes[0][0])
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Dropout":
            return nn.Dropout(layer.get("dropout_param", {}).get("dropout_ratio", 0.5))
        case "Concat":
            return FunctionModule(lambda *tensors: torch.cat(tensors, 1))
        case "Eltwise":
            return FunctionModule(torch.add)
    raise ValueError(f"no PyTorch module is known for the layer type {layer['type']}")


class TorchNet(nn.Module):
    """Maps images to scores: the net without its last layer, which is the softmax or the loss."""

    def __init__(self, layers):
        super().__init__()
        self.layers = [layer for layer in layers[:-1] if layer["type"] not in ("Input", "BatchNorm")]
        with torch.device("meta"):  # skips PyTorch's parameter initialization
            self.layer_modules = nn.ModuleList(map(_create_module, self.layers))
        self.to_empty(device="cpu")
        for layer, layer_module in zip(self.layers, self.layer_modules, strict=True):
            if isinstance(layer_module, nn.BatchNorm2d):
                layer_module.reset_running_stats()
            for parameter, values in zip(layer_module.parameters(), generate_parameters(layer), strict=True):
                parameter.data.copy_(torch.from_numpy(values))
        self._connections = [(layer["bottom"], layer["top"][0]) for layer in self.layers]

    def forward(self, images):
        blobs = {"data": images}
        for (bottoms, top), layer_module in zip(self._connections, self.layer_modules, strict=True):
            blobs[top] = layer_module(*[blobs[name] for name in bottoms])
        return blobs[top].flatten(1)

    def sample_gradients(self):
        for layer, layer_module in zip(self.layers, self.layer_modules, strict=True):
            if layer["shapes"] and len(layer["shapes"][0]) > 1:
                weights = next(layer_module.parameters())
                yield f"gradient of {layer['name']}", sample_gradient(weights.grad).cpu().numpy().copy()


def _prepare_training(module, images, labels):
    """Return the scores and gradient samples of one pass without Dropout, and a function that runs a training step."""
    for layer_module in module.train().layer_modules:
        layer_module.train(not isinstance(layer_module, nn.Dropout))
    nn.functional.cross_entropy(scores := module(images), labels).backward()
    result = {"scores": scores.detach().cpu().numpy(), **dict(module.sample_gradients())}
    settings = SOLVER_SETTINGS["base_lr"], SOLVER_SETTINGS["momentum"]
    optimiser = torch.optim.SGD(
        module.train().parameters(), *settings, weight_decay=SOLVER_SETTINGS["weight_decay"], fused=True
    )

    def step():
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(images), labels).backward()
        optimiser.step()

    return result, step


def _prepare_inference(module, images, device, layout):
    """Return the scores, and a function that runs inference from a host tensor to a host tensor."""

    @torch.inference_mode()
    def compute_scores():
        return module(images.to(device, memory_format=layout))

    module.eval()
    return {"scores": compute_scores().cpu().numpy()}, lambda: compute_scores().softmax(1).cpu()


@torch.inference_mode()
def _capture_inference(module, images, layout):
    """Return a function that runs inference, with all work between the two transfers in a CUDA graph."""
    device_images = images.to("cuda", memory_format=layout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        probabilities = module(device_images).softmax(1)

    @torch.inference_mode()
    def infer():
        device_images.copy_(images)
        graph.replay()
        return probabilities.cpu()

    return infer


def run_workload(workload, config):
    """Yield a (variant, result) pair for each precision and layout."""
    device = "cuda" if torch.cuda.is_available() or not config["may_use_cpu"] else "cpu"
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    template = TorchNet(workload["layers"])
    images, labels = map(torch.from_numpy, generate_batch(workload))
    torch.backends.cudnn.benchmark = True
    for precision in "float32", "TF32":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"
        for name, layout in LAYOUTS.items():
            module = copy.deepcopy(template).to(device, memory_format=layout)
            if workload["is_training"]:
                result, run_once = _prepare_training(module, images.to(device, memory_format=layout), labels.to(device))
            else:
                result, run_once = _prepare_inference(module, images, device, layout)
            result["seconds"] = measure_seconds(run_once, synchronize, config["seconds"])
            if device == "cuda" and not workload["is_training"]:
                result["graph seconds"] = measure_seconds(
                    _capture_inference(module, images, layout), synchronize, config["seconds"]
                )
            result["engine"] = f"PyTorch {torch.__version__} on {device}, cuDNN {torch.backends.cudnn.version()}"
            yield f"{precision} {name}", result
            del module, run_once
            torch.cuda.empty_cache()
