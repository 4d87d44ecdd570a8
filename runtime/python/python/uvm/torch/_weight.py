"""Tensors that are on the device whenever an operation uses them.

A GPU cannot fault, so it must never read a weight that has been evicted. PyTorch's dispatcher shows
this class every operation on a weight, whoever asks for it: Python, C++, autocast, `vmap` or a
backward pass. Only an address gets past it, and the methods that give one out are covered here too.
"""

from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex, TypeVar, cast

import torch
from torch._ops import OpOverload

from .._errors import Error, ErrorKind
from ._home import Home, mode_of, set_data
from ._layout import addresses_of, bytes_of, laid_out_like
from ._operation import Operand, effects_of, run, tensors_in

_F = TypeVar("_F", bound=Callable[..., Any])


def uncompiled(function: _F) -> _F:
    """Keeps `torch.compile` out of `function` and all that it calls."""
    return cast(_F, torch.compiler.disable(function))


class Weight(torch.Tensor):
    """An offloaded parameter or buffer, or a view of one."""

    _uvm_home: Home | None = None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, effects = kwargs or {}, effects_of(func)
        if len(types) > 1:
            return NotImplemented
        if effects.may_only_view:
            return func.decompose(*args, **kwargs)
        operands = [
            operand
            for key, value in (*enumerate(args), *kwargs.items())
            for tensor in tensors_in(value)
            if (operand := _operand(tensor, is_written=key in effects.written))
        ]
        with torch._C._DisableTorchDispatch():
            if effects.uses_elements:
                result = run(func, args, kwargs, operands)
            else:
                result = func(*args, **kwargs)
            return _guarded(result, operands)

    @property
    def data(self) -> torch.Tensor:
        """As any tensor's. New values are copied in, so that the weight stays in the budget."""
        data: torch.Tensor = vars(torch._C.TensorBase)["data"].__get__(self)
        return data

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        home, new_home = home_of(self), home_of(new)
        if home is None or new_home is not None:
            set_data(self, new)
            if new_home is not None:
                _register(self, new_home)
            return
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            refuse_conversion()
        # Whoever has kept the old data must go on seeing it.
        mine = addresses_of(self)
        others = [(other, addresses_of(other)) for other in home.tensors.values()]
        sharing = [
            other
            for other, theirs in others
            if other is not self and theirs.start < mine.stop and mine.start < theirs.stop
        ]
        home.move_out(sharing, self.device)
        with mode_of(self):
            self.data.copy_(new.detach())

    def data_ptr(self) -> int:
        if operand := _operand(self):
            operand.home.pager.expose(operand.home.pager.step_of(operand.addresses))
        return super().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._exposed().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._exposed().requires_grad_(self.requires_grad).__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach().clone())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._copy(torch.device("cpu")).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._copy(self.device)

    def _copy(self, device: torch.device) -> torch.Tensor:
        copy = self.detach().to(device, copy=True)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def _exposed(self) -> torch.Tensor:
        self.data_ptr()
        return _unguarded(self)


def home_of(tensor: torch.Tensor) -> Home | None:
    """Where `tensor` lies, if it is offloaded. `set_` can have given it other memory."""
    return operand.home if (operand := _operand(tensor)) else None


def is_ready(tensor: object) -> bool:
    """Whether the calling thread's kernels can read `tensor`, if there is one, as it is."""
    if type(tensor) is Weight:
        return tensor._uvm_home is None or tensor._uvm_home.is_kept()
    return tensor is None or type(tensor) is torch.Tensor


def adopt(tensor: torch.Tensor, data: torch.Tensor, home: Home) -> None:
    """Makes an ordinary `tensor` a weight with the memory of `data`, which lies in `home`."""
    if isinstance(tensor, torch.nn.Parameter):
        vars(tensor)["_is_param"] = True
    _swap(
        tensor, torch.Tensor._make_subclass(Weight, data, tensor.is_leaf and tensor.requires_grad)
    )
    _register(tensor, home)


def disown(weight: torch.Tensor) -> None:
    """Makes `weight`, which has other memory now, an ordinary tensor."""
    kind = torch.nn.Parameter if vars(weight).pop("_is_param", False) else torch.Tensor
    with mode_of(weight):
        _swap(weight, torch.Tensor._make_subclass(kind, _unguarded(weight), weight.requires_grad))
    del vars(weight)["_uvm_home"]


def refuse_conversion() -> NoReturn:
    raise Error(
        "an offloaded weight cannot change its shape, dtype or device: call remove() on what "
        "offload() returned first",
        ErrorKind.INVALID_OPERATION,
    )


def _operand(tensor: torch.Tensor, *, is_written: bool = False) -> Operand | None:
    if type(tensor) is Weight and (home := tensor._uvm_home) is not None:
        addresses = addresses_of(tensor)
        if addresses.start in home.addresses:
            return Operand(tensor, home, addresses, is_written)
    return None


def _guarded(result: Any, operands: list[Operand]) -> Any:
    """Makes the views among an operation's results weights too."""
    if isinstance(result, list | tuple):
        return type(result)([_guarded(item, operands) for item in result])
    if type(result) is torch.Tensor and result.layout == torch.strided and not result.is_nested:
        address = result.data_ptr()
        for operand in operands:
            if address in operand.home.addresses:
                view = torch.Tensor._make_subclass(Weight, result)
                _register(view, operand.home)
                return view
    return result


def _unguarded(tensor: torch.Tensor) -> torch.Tensor:
    return laid_out_like(tensor, bytes_of(tensor))


def _register(weight: torch.Tensor, home: Home) -> None:
    vars(weight)["_uvm_home"] = home
    home.tensors[id(weight)] = weight


def _swap(tensor: torch.Tensor, replacement: torch.Tensor) -> None:
    """Makes `tensor` what `replacement` is. Unlike `swap_tensors`, this allows other references."""
    torch._C._swap_tensor_impl(tensor, replacement)
    tensor.__class__, replacement.__class__ = replacement.__class__, tensor.__class__
    # Setting them gives the hooks to the new tensor.
    tensor._backward_hooks = tensor._backward_hooks
