"""Tensors that say they are on a card, and the rules that CUDA has for operators on them.

Python sees `cuda:i`. C++ sees `meta:i`, for which autograd needs no driver and no streams.
"""

import contextlib
import copy
import functools

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from .machine import machine

# These read a result or a status on the host, but have no tag that says so.
_UNTAGGED_WAITS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FILLING = {"fill", "fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_SEQUENCES = list, tuple
_PRODUCTS = {"mm", "bmm", "addmm", "mv", "dot"}


class OnCard(torch.Tensor):
    card: int
    is_cuda, is_cpu, is_meta = True, False, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    @property
    def device(self):
        return torch.device("cuda", self.card)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"{_plain(self)} on {self.device}"

    def __deepcopy__(self, memo):
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        duplicate.__dict__ = copy.deepcopy(self.__dict__, memo)
        return duplicate


@functools.cache
def _kind(card):
    return type(f"OnCard{card}", (OnCard,), {"card": card})


def card_of(tensor):
    """None on the host."""
    return tensor.card if isinstance(tensor, OnCard) else None


def _plain(tensor):
    """A CPU tensor over the same memory."""
    with no_dispatch():
        plain = torch.empty(0, dtype=tensor.dtype)
        plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(plain, tensor.is_neg())
    return plain


# These two do what torch's pytree would, for an operator's arguments, but much faster.
def _tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = [*tree.values()]
    return [t for part in tree for t in _tensors(part)] if isinstance(tree, _SEQUENCES) else []


def _mapped(change, tree):
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {name: _mapped(change, part) for name, part in tree.items()}
    if isinstance(tree, _SEQUENCES):
        return type(tree)([_mapped(change, part) for part in tree])
    return tree


def _named_card(device):
    if device is None or device.type == "cpu" or device == torch.device("meta"):
        return None
    return machine().index(device)


def _require_one_device(func, name, args, kwargs):
    tensors = _tensors((args, kwargs))
    if name in _INDEXING:  # indices may come from the host
        indices = [index for index in args[1] if index is not None]
        if any(card_of(index) not in (None, card_of(args[0])) for index in indices):
            raise RuntimeError("indices should be either on cpu or on the same device")
        if any(card_of(index) is None or index.dtype == torch.bool for index in indices):
            machine().wait("indexing by a mask, or from the host")
        tensors = _tensors((args[0], args[2:]))
    if torch.Tag.pointwise in func.tags or name in _FILLING | _INDEXING:  # and so may a scalar
        written = kwargs.get("out", args[0]) if func._schema.is_mutable else None
        tensors = [t for t in tensors if t.ndim or t is written or card_of(t) is not None]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {func} found {sorted(devices)}"
        )


def _enforce(func, args, kwargs, destination):
    name = func.overloadpacket.__name__
    if name in ("copy_", "_to_copy"):
        if None in (destination, *map(card_of, _tensors(args))):
            machine().wait("a copy between host and device")
        return
    _require_one_device(func, name, args, kwargs)
    if (
        generator := kwargs.get("generator")
    ) is not None and generator._cdata not in machine().made:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{name} on a GPU is not implemented for {args[0].dtype}")
    sized = name in _INDEXING or kwargs.get("output_size") is not None
    checks = name in _UNTAGGED_WAITS or kwargs.get("check_errors")
    if checks or (_WAITING_TAGS.intersection(func.tags) and not sized):
        machine().wait(name)


def _new_storages(results, operands):
    old = {tensor.untyped_storage().data_ptr() for tensor in _tensors(operands)}
    storages = (tensor.untyped_storage() for tensor in _tensors(results))
    return [storage for storage in storages if storage.data_ptr() not in old]


def _node(work, results):
    def again():
        for old, new in zip(results, _tensors(work()), strict=True):
            old.copy_(new)

    return again


def _dispatch(func, args, kwargs):
    if func is torch.ops.prim.device.default:
        return torch.device("meta", args[0].card)
    cards = [t.card for t in _tensors((args, kwargs)) if isinstance(t, OnCard)]
    device = kwargs.get("device")
    destination = _named_card(device) if device or not cards else cards[0]
    if not cards and destination is None:
        return func(*args, **kwargs)
    if func.namespace == "dcgp_cuda":  # through the package's own code, down to the pointers
        with Rules():
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    _enforce(func, args, kwargs, destination)
    machine().contexts |= {*cards, destination} - {None}
    return _compute(func, args, kwargs, destination)


def _compute(func, args, kwargs, destination):
    capture, given = machine().capture, {}

    def unwrap(tensor):
        if isinstance(tensor, OnCard):
            plain = _plain(tensor)
        else:  # a graph keeps the value that a host's scalar had
            plain = tensor.clone() if capture else tensor
        given[id(plain)] = tensor
        if capture:  # whatever the schema says: batch_norm's does not admit to writing
            capture.protect(plain)
        return plain

    on_host = {"device": torch.device("cpu")} if kwargs.get("device") else {}
    args, kwargs = _mapped(unwrap, (args, kwargs | on_host))
    draws = torch.Tag.nondeterministic_seeded in func.tags
    drawing = machine().generators[destination].as_default if draws else contextlib.nullcontext

    def work():
        with drawing():
            return func(*args, **kwargs)

    def wrap(plain):
        if (tensor := given.get(id(plain))) is None:
            if destination is None:
                return plain
            return torch.Tensor._make_subclass(_kind(destination), plain, dispatch_device=True)
        if (tensor.shape, tensor.stride()) != (plain.shape, plain.stride()):  # as by squeeze_
            with no_dispatch():
                tensor.as_strided_(plain.shape, plain.stride(), plain.storage_offset())
        return tensor

    result, weighs = work(), machine().peak is not None and destination is not None
    fresh = _new_storages(result, (args, kwargs)) if capture or weighs else []
    for storage in fresh if weighs else ():
        machine().allocated(storage)
    if capture and (fresh or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags)):
        capture.nodes.append(_node(work, _tensors(result)))
    return _mapped(wrap, result)


class Rules(TorchDispatchMode):
    """Also sees the operators that make a card's tensor from none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})
