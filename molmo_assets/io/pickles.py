"""Reads pickles without running or importing anything that they name.

Not even numpy's own constructors are handed out: given an object dtype, they read pointers from the
file. Arrays are rebuilt here from checked parts.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def plain(self) -> np.dtype[Any] | None:
        """None unless it is one of numbers or text."""
        name = f"{self.order}{self.code}"
        return np.dtype(name) if re.fullmatch(r"[<>=|][biufcSU][1-9]\d{0,5}", name) else None


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        _, shape, kind, is_fortran, content = state
        if (dtype := _Dtype.plain(kind)) is not None:
            np.frombuffer(content, dtype).reshape(shape)  # Proves that the shape asks for no more than is there.
            super().__setstate__((1, shape, dtype, is_fortran, content))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _from_buffer(content: bytes, kind: _Dtype, shape: Any = (), order: Any = "C", *_: Any) -> Any:
    dtype = _Dtype.plain(kind)
    return None if dtype is None else np.frombuffer(content, dtype).reshape(shape, order=order)[()]


def _scalar(kind: _Dtype, content: bytes) -> Any:
    return _from_buffer(content, kind)


def _latin_1(text: str, _: str) -> bytes:
    return str.encode(text, "latin-1")


_NUMPY: dict[str, Callable[..., Any]] = {
    "multiarray._reconstruct": lambda *_: _Array(0),
    "multiarray.scalar": _scalar,
    "numeric._frombuffer": _from_buffer,
}
_PATHS = {
    "Path": PurePosixPath,
    "PosixPath": PurePosixPath,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
}
_ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    **{f"numpy.{core}.{name}": build for core in ("core", "_core") for name, build in _NUMPY.items()},
    **{f"{module}.{name}": build for module in ("pathlib", "pathlib._local") for name, build in _PATHS.items()},
    "collections.OrderedDict": dict,
    "_codecs.encode": _latin_1,
}


class AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if build := _ALLOWED.get(f"{module}.{name}"):
            return lambda *arguments: build(*arguments)  # A fresh wrapper, since a pickle can set attributes.
        return self.stand_in(module, name)

    def stand_in(self, module: str, name: str) -> type:
        if (module, name) == ("numpy", "ndarray"):
            return object  # Arrays only name it, as an argument that we ignore.
        raise pickle.UnpicklingError(f"{module}.{name} is not on the allow-list")

    @classmethod
    def loads(cls, content: bytes) -> Any:
        for opcode, argument, _ in pickletools.genops(content):
            # The unpickler makes room for any slot number that it is given.
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise pickle.UnpicklingError("it asks for more room than it can fill")
        return cls(io.BytesIO(content)).load()


class _StrictArray(_Array):
    objects: list[Any] | None = None
    """One item: what an array of objects held. numpy never sees it."""

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, _, content = state
        if kind.code in ("O4", "O8") and len(shape) <= 1 and isinstance(content, list):
            self.objects = [content] if shape else content
        elif _Dtype.plain(kind) is None:
            raise pickle.UnpicklingError(f"its arrays of {kind.code} are not on the allow-list")
        else:
            super().__setstate__(state)


class _StrictUnpickler(AllowListUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda *_: _StrictArray(0)) if name == "_reconstruct" else found


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`done` keeps a pickle that repeats one list at every level from growing without bound."""
    if id(value) not in done:
        if isinstance(value, _StrictArray):
            done[id(value)] = np.array(value) if value.objects is None else _plain(value.objects[0], done)
        elif isinstance(value, dict):
            done[id(value)] = {key: _plain(each, done) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            done[id(value)] = type(value)(_plain(each, done) for each in value)
    return done.get(id(value), value)


def load_plain_pickle(content: bytes) -> Any:
    """Numbers, text, containers and arrays. An array of objects gives a list, or the one value that it wraps."""
    return _plain(_StrictUnpickler.loads(content), {})
