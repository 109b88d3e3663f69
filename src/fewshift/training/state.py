"""Convert a method's weights, buffers and optimizer state to and from named tensors."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewshift.methods.base import Method

TensorGroups = dict[str, dict[str, Tensor]]


def get_method_tensors(method: Method) -> TensorGroups:
    tensor_groups = {
        name: optimizer.state[parameter]
        for name, (optimizer, parameter) in _name_optimizer_parameters(method).items()
    }
    return tensor_groups | {"method": method.state_dict()}


def restore_method(method: Method, tensor_groups: TensorGroups) -> None:
    method.load_state_dict(tensor_groups["method"])
    for name, (optimizer, parameter) in _name_optimizer_parameters(method).items():
        for key, value in tensor_groups.get(name, {}).items():
            # Fused optimizers assume that a state tensor has its parameter's memory layout.
            if value.shape == parameter.shape:
                value = torch.empty_like(parameter).copy_(value)
            elif optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"):
                value = value.to(parameter.device)  # such as Adam's step count
            optimizer.state[parameter][key] = value


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _name_optimizer_parameters(method: Method) -> dict[str, tuple[Optimizer, Tensor]]:
    pairs = [
        (optimizer, parameter)
        for optimizer in method.optimizers
        for parameter in get_parameters(optimizer)
    ]
    return {f"optimizer {index}": pair for index, pair in enumerate(pairs)}
