"""Tensors that are on the device whenever an operation uses them.

A GPU cannot fault, so it must never read a weight that has been evicted. PyTorch's dispatcher shows
this class every operation on a weight, whoever asks for it: Python, C++, autocast, `vmap` or a
backward pass. Only an address gets past it, and the methods that give one out are covered here too.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex, TypeVar, cast

import torch
from torch._ops import OpOverload

from .._errors import Error, ErrorKind
from .._native import StandIn
from ._home import Home, drop_stand_in, mode_of, set_data
from ._layout import alias_of, span_of, storage_of
from ._lookups import EMBEDDING, embed
from ._operation import Argument, Effects, effects_of, refold, run
from ._shortcuts import SHORTCUTS
from ._tensors import tensors_in

_F = TypeVar("_F", bound=Callable[..., Any])


def _uncompiled(function: _F) -> _F:
    """Keeps `torch.compile` out of `function` and all that it calls."""
    return cast(_F, torch.compiler.disable(function))


class Weight(torch.Tensor):
    """An offloaded parameter or buffer, or a view of one."""

    _uvm_home: Home | None = None
    _uvm_kind: type[torch.Tensor] = torch.Tensor
    """The class that it had, and that its copies have."""
    _uvm_stand_in: StandIn | None = None
    """What the shortcuts read in its place. They have it made when they need it."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    @_uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, effects = kwargs or {}, effects_of(func)
        for kind in types:
            if not issubclass(kind, Weight):
                return NotImplemented
        if effects.may_fold and (product := refold(func, *args)) is not None:
            return product
        if effects.is_simple and not kwargs and (home := _sole_home(args)) is not None:
            with torch._C._DisableTorchDispatch():
                if not effects.uses_elements:
                    return _guarded(func._op(*args), [home])
                if home.pager.fits(home.step):
                    return _guarded(home.pager.operate(home.step, (), func._op, *args), [home])
        is_lookup = func is EMBEDDING and not (kwargs or isinstance(args[1], Weight))
        if is_lookup and (home := home_of(args[0])) and (rows := embed(home, *args)) is not None:
            return rows
        if effects.may_only_view:
            return func.decompose(*args, **kwargs)
        if func.overloadpacket is _SET:
            _prepare_to_set(*args)
        if effects.narrow and not kwargs:
            args = effects.narrow(_count_parts, *args) or args
        operands = _operands(effects, args, kwargs)
        for operand in operands:
            if operand.is_written:
                drop_stand_in(operand.tensor)
        with torch._C._DisableTorchDispatch():
            if effects.uses_elements:
                result = run(func._op, args, kwargs, operands)
            else:
                result = func._op(*args, **kwargs)
            return _guarded(result, [operand.home for operand in operands])

    @_uncompiled
    def __mul__(self, other: Any) -> Any:
        """A norm scales by its own small weight, and dispatching that would double its time."""
        scaled = SHORTCUTS.scale(self, other)
        return super().__mul__(other) if scaled is None else scaled

    def _uvm_make_stand_in(self) -> StandIn | None:
        may_have_tangent = torch.autograd.forward_ad._current_level >= 0
        home = home_of(self) if type(self) is Weight and not may_have_tangent else None
        return home.give_stand_in(self) if home and home.is_filled_by(self) else None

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
        mine = span_of(self)
        others = [(other, span_of(other)) for other in home.tensors.values()]
        sharing = [
            other
            for other, theirs in others
            if other is not self and theirs.start < mine.stop and mine.start < theirs.stop
        ]
        home.move_out(sharing, self.device)
        with mode_of(self):
            self.data.copy_(new.detach())

    def data_ptr(self) -> int:
        if (home := home_of(self)) is not None:
            home.unpack()
            home.pager.expose(home.step_of(span_of(self)))
        return torch._C.TensorBase.data_ptr(self)

    def untyped_storage(self) -> torch.UntypedStorage:
        if (home := home_of(self)) is not None:
            home.unpack()
            home.pager.expose(home.step)
        return storage_of(self)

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
        ordinary = self._copy(self.device)
        vars(ordinary).update(copy.deepcopy(vars(ordinary), memo))
        return ordinary

    def _copy(self, device: torch.device) -> torch.Tensor:
        data = self.detach().to(device, copy=True)
        ordinary = torch.Tensor._make_subclass(self._uvm_kind, data, self.requires_grad)
        vars(ordinary).update({key: it for key, it in vars(self).items() if key not in _OURS})
        return ordinary

    def _exposed(self) -> torch.Tensor:
        self.data_ptr()
        return alias_of(self)


_SET = torch.ops.aten.set_

_OURS = "_uvm_home", "_uvm_kind", "_uvm_stand_in", "_is_param"
"""The attributes that a tensor has only as a weight."""


def home_of(tensor: torch.Tensor) -> Home | None:
    """Where `tensor` lies, if it is offloaded. `set_` can have given it other memory."""
    home = tensor._uvm_home if isinstance(tensor, Weight) else None
    return home if home is not None and home.holds(tensor) else None


def adopt(tensor: torch.Tensor, data: torch.Tensor, home: Home) -> None:
    """Makes an ordinary `tensor` a weight with the memory of `data`, which lies in `home`."""
    kind, requires_grad = type(tensor), tensor.is_leaf and tensor.requires_grad
    if kind is torch.nn.Parameter:
        vars(tensor)["_is_param"] = True
    _swap(tensor, torch.Tensor._make_subclass(_weight_class(kind), data, requires_grad))
    vars(tensor)["_uvm_kind"] = kind
    _register(tensor, home)
    _watch_assignments()


def disown(weight: torch.Tensor) -> None:
    """Makes `weight`, which has other memory now, what it was before."""
    if isinstance(weight, Weight):
        with mode_of(weight):
            data = alias_of(weight)
            _swap(weight, torch.Tensor._make_subclass(weight._uvm_kind, data, weight.requires_grad))
        for name in _OURS:
            vars(weight).pop(name, None)


def refuse_conversion() -> NoReturn:
    raise Error(
        "an offloaded weight cannot change its shape, dtype or device: call remove() on what "
        "offload() returned first",
        ErrorKind.INVALID_OPERATION,
    )


@functools.cache
def _watch_assignments() -> torch.library.Library:
    """Hears of `other.data = weight`, which is no operation, through the check that it makes."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def watched(tensor: torch.Tensor, new: torch.Tensor) -> Any:
        if not isinstance(tensor, Weight):
            _share(tensor, new)
        return check.decompose(tensor, new)

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]
    # Ordinary tensors do not have this key.
    library.impl(check, watched, "PythonTLSSnapshot")  # type: ignore[no-untyped-call, unused-ignore]
    return library


def _prepare_to_set(tensor: torch.Tensor, source: object = None, *_: object) -> None:
    sources = tensors_in(source)
    if isinstance(tensor, Weight):
        drop_stand_in(tensor)
        # `set_` asks both for their addresses.
        for home in filter(None, map(home_of, [tensor, *sources])):
            home.unpack()
    for each in sources:
        _share(tensor, each)


def _share(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Prepares for `tensor` to get the memory of `source`."""
    if (home := home_of(source)) is None:
        return
    if isinstance(tensor, Weight):
        _register(tensor, home)
    else:
        # Its uses cannot be seen, so that must be ordinary memory.
        home.vacate(source.device)


@functools.cache
def _weight_class(kind: type[torch.Tensor]) -> type[Weight]:
    """A subclass of `Parameter` keeps its own methods, such as bitsandbytes' for quantizing."""
    if kind in (torch.Tensor, torch.nn.Parameter):
        return Weight
    own = {"__torch_function__": inspect.getattr_static(kind, "__torch_function__")}
    return type(kind.__name__, (Weight, kind), own)


def _operands(effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Argument]:
    return [
        Argument(tensor, home, key in effects.written)
        for key, value in (*enumerate(args), *kwargs.items())
        for tensor in tensors_in(value)
        if (home := home_of(tensor)) is not None
    ]


def _sole_home(args: tuple[Any, ...]) -> Home | None:
    """The home that the only weight among `args` fills, if it is not packed."""
    weights = [argument for argument in args if isinstance(argument, Weight)]
    if len(weights) != 1 or (home := home_of(weights[0])) is None or home.packed is not None:
        return None
    return home if home.is_filled_by(weights[0]) else None


def _count_parts(tensor: torch.Tensor) -> int:
    return home.count_parts(tensor) if (home := home_of(tensor)) else 0


def _guarded(result: Any, homes: list[Home]) -> Any:
    """Makes the views among an operation's results weights too."""
    if isinstance(result, (list, tuple)):
        return type(result)([_guarded(item, homes) for item in result])
    if type(result) is torch.Tensor and not result.is_nested:
        for home in homes:
            if home.holds(result):
                view = torch.Tensor._make_subclass(Weight, result)
                _register(view, home)
                return view
    return result


def _register(weight: torch.Tensor, home: Home) -> None:
    vars(weight)["_uvm_home"] = home
    home.tensors[id(weight)] = weight


def _swap(tensor: torch.Tensor, replacement: torch.Tensor) -> None:
    """Makes `tensor` what `replacement` is. Unlike `swap_tensors`, this allows other references."""
    torch._C._swap_tensor_impl(tensor, replacement)
    tensor.__class__, replacement.__class__ = replacement.__class__, tensor.__class__
    # Setting them gives the hooks to the new tensor.
    tensor._backward_hooks = tensor._backward_hooks
