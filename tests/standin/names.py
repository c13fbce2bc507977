"""Turns `cuda` into the device that C++ sees, before torch looks for a driver.

Torch fills no tensor that it makes on `meta`, so those with data are made on the host and moved.
"""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .machine import machine
from .tensors import OnCard, card_of


def _inner(value):
    named = isinstance(value, torch.device | str) and str(value).startswith("cuda")
    return torch.device("meta", machine().index(value)) if named else value


def _from_data(func, data, dtype=None, device=None, requires_grad=False):
    if not isinstance(data, torch.Tensor):
        return func(data, dtype=dtype).to(device).requires_grad_(requires_grad)
    if func is torch.as_tensor:
        return data.to(device, dtype)
    return data.detach().to(device, dtype, copy=True).requires_grad_(requires_grad)


def _subscripted(func, tensor, key, *value):
    parts = key if isinstance(key, tuple) else (key,)
    parts = [torch.tensor(p) if isinstance(p, list | range | np.ndarray) else p for p in parts]
    if value and isinstance(value[0], int | float):
        value = [tensor.new_full((), value[0])]
    return func(tensor, tuple(parts), *value)


class Names(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if "device" in kwargs:
            kwargs["device"] = _inner(kwargs["device"])
        on_card = bool(args) and isinstance(args[0], OnCard)
        if name == "cuda":
            return args[0].to(torch.device("meta", machine().index(*args[1:])))
        if name == "to":
            return func(*map(_inner, args), **kwargs)
        if name in ("tensor", "as_tensor") and (on_card or kwargs.get("device")):
            return _from_data(func, *args, **kwargs)
        if name == "new_tensor" and on_card:
            like = {"dtype": args[0].dtype, "device": _inner(args[0].device)}
            return _from_data(torch.tensor, args[1], **like | kwargs)
        if name in ("__getitem__", "__setitem__") and on_card:
            return _subscripted(func, *args)
        if func == torch.Tensor.data.__set__ and card_of(args[0]) != card_of(args[1]):
            moved = torch.nn.Parameter(args[1], args[0].requires_grad)  # as Module.to does it
            return torch.utils.swap_tensors(args[0], moved)
        return func(*args, **kwargs)
