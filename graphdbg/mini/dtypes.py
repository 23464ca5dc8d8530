"""Element types, and the conversion of Python values to arrays."""

import builtins
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType:
    """An element type. Strings are held as `bytes` in object arrays."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.numpy: np.dtype[Any] = np.dtype(object if name == "string" else name)
        self.as_numpy_dtype = self.numpy.type
        self.is_floating = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind in "iu"
        self.base_dtype = self
        _BY_NAME[name] = self

    def __repr__(self) -> str:
        return f"tf.{self.name}"


_BY_NAME: dict[str, DType] = {}
float16, float32, float64 = DType("float16"), DType("float32"), DType("float64")
int8, int16, int32, int64 = DType("int8"), DType("int16"), DType("int32"), DType("int64")
uint8, bool, string = DType("uint8"), DType("bool"), DType("string")
_PYTHON_DEFAULTS = {float64: float32, int64: int32}


def as_dtype(spec: Any) -> DType:
    """The DType meant by a DType, a name, or a NumPy or Python type."""
    if isinstance(spec, DType):
        return spec
    if spec is float or (isinstance(spec, str) and spec == "float"):
        return float32
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    if spec is not None and np.dtype(spec).kind in "OSU":
        return string
    if spec is None or np.dtype(spec).name not in _BY_NAME:
        raise TypeError(f"unsupported dtype {spec!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[np.dtype(spec).name]


def to_array(value: Any, dtype: DType | None = None, *, lossy: builtins.bool = False) -> Array:
    """A fresh array of `value`. Only a `lossy` conversion turns floats into integers."""
    array = np.asarray(value)
    if array.dtype.kind in "OSU" and dtype in (None, string):
        items = np.array(value, dtype=object)
        encoded = [item.encode() if isinstance(item, str) else item for item in items.flat]
        if not all(isinstance(item, bytes) for item in encoded):
            raise TypeError(f"cannot make a tensor of {value!r:.80}")
        return np.array(encoded, dtype=object).reshape(items.shape)
    if dtype is None:
        dtype = as_dtype(array.dtype)
        too_big = dtype is int64 and (array != array.astype(np.int32)).any()
        if not too_big and not isinstance(value, np.ndarray | np.generic):
            dtype = _PYTHON_DEFAULTS.get(dtype, dtype)
    sources = "biuf" if lossy or dtype.is_floating else "biu" if dtype.is_integer else "b"
    if array.size and (dtype is string or array.dtype.kind not in sources):
        raise TypeError(f"expected {dtype.name} values, got {value!r:.80}")
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy)
