"""A tensor that refuses writes, for views. Torch has no such flag.

A view may be the node's own memory, which is mapped read-only, so a write would crash the process.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class ReadOnlyTensor(torch.Tensor):
    """A tensor that torch's operations do not write to.

    A result that shares its memory is read-only too, and any other result is a plain tensor.
    """

    # `describe` reads this, and so refuses the tensor as the buffer of a get.
    is_read_only = True

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            views = [it for it in tree_leaves((arguments, options)) if isinstance(it, cls)]
            guard = _WriteGuard({_storage_of(view) for view in views})
            with guard:
                result = function(*arguments, **(options or {}))
            if type(result) in (tuple, list):
                return type(result)(map(guard.protect, result))
            return guard.protect(result)

    def _plain(self) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def _refuse_write(self, *arguments: object) -> NoReturn:
        raise RuntimeError("this would write to a read-only view; clone() it first")

    # These write through a pointer, where `_WriteGuard` does not see them.
    apply_ = map_ = map2_ = _refuse_write

    def __format__(self, specification: str) -> str:
        return format(self._plain(), specification)

    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _storage_of(value: object) -> int | None:
    """Return the identity of a tensor's storage, or `None` for anything that has none."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return None


class _WriteGuard(TorchDispatchMode):
    """Refuses each operation whose schema says that it writes to one of these storages."""

    def __init__(self, storages: set[int | None]) -> None:
        super().__init__()
        self._storages = storages - {None}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(
        self,
        operation: Any,
        types: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = options or {}
        for at, parameter in enumerate(operation._schema.arguments):
            if parameter.alias_info is None or not parameter.alias_info.is_write:
                continue
            written = arguments[at] if at < len(arguments) else options.get(parameter.name)
            if any(_storage_of(tensor) in self._storages for tensor in tree_leaves(written)):
                raise RuntimeError(f"{operation} would write to a read-only view; clone() it first")
        return operation(*arguments, **options)

    def protect(self, result: Any) -> Any:
        """Return `result`, as a read-only tensor if it shares one of the storages."""
        if type(result) is torch.Tensor and _storage_of(result) in self._storages:
            return result.as_subclass(ReadOnlyTensor)
        return result
