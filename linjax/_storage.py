"""Saved models: one `.npz` of named arrays, with a JSON header that says how they fit together.

Loading runs no code from the file. It builds only linjax's own classes, and sets only their
declared fields. A field that is newer than a file takes its default.
"""

import dataclasses
import functools
import io
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ._core.geometry import Hyperplane
from ._core.loss import Loss, named
from ._core.model import AbstractModel
from ._core.solution import Solution
from ._models.bases import AbstractBasis
from ._models.correspondence import Points
from ._numerics.gaussian import Precision, Support
from ._numerics.subspace import SubspacePrecision

_VERSION = 2
_HEADER = "__header__"
_ZIP_START = b"PK\x03\x04"


def _with_subclasses(*classes: type) -> Iterator[type]:
    for cls in classes:
        yield from (cls, *_with_subclasses(*cls.__subclasses__()))


@functools.cache
def _classes() -> dict[str, type]:
    """What a file may hold, by name: linjax's models, its bases, and their parts."""
    parts = Hyperplane, Points, Precision, SubspacePrecision, Support
    found = _with_subclasses(AbstractModel, AbstractBasis, *parts)
    return {
        cls.__name__: cls
        for cls in found
        if cls.__module__.partition(".")[0] == "linjax" and not cls.__name__.startswith("Abstract")
    }


# What `zipfile`, NumPy and the walk over a header raise on bytes that they can't make sense of.
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _Refused(ValueError):
    """A file that can't be loaded for a reason other than damage."""


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model to `path`, atomically: a reader sees the old file or the new one, whole.

    Args:
        path: The file's exact name, by custom ending in `.npz`.
        model: A model, a batch of them from `jax.vmap`, or any Equinox module.

    Example:
        ```python
        lj.save("iris.npz", lj.solve(lj.FisherDiscriminant(4, 3), X, y).model)
        ```
    """
    if not isinstance(model, eqx.Module) or isinstance(model, Solution):
        raise TypeError(
            f"save(path, model) takes a model, not a {type(model).__name__}. A Solution has one as "
            "`model`, and a scikit-learn estimator as `model_`."
        )
    arrays: dict[str, Any] = {}
    header = {"format": "linjax", "version": _VERSION, "model": _describe(model, "model", arrays)}
    # The header goes first, so that an archive whose index is cut short is still known as ours.
    entries: dict[str, Any] = {_HEADER: json.dumps(header).encode()} | arrays
    target = Path(path).resolve()
    draft = target.with_name(f".linjax-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read a model that `save` wrote, in this version of linjax or an earlier one.

    Arrays keep their dtype. While JAX's x64 setting is off, 64-bit ones stay NumPy arrays.

    Args:
        path: The file.
        like: Only for a model that holds your own modules or functions: a model of the same
            structure. It supplies their code, and the file their numbers.

    Raises:
        ValueError: If the file is damaged, is not linjax's, or is from a newer version.

    Example:
        ```python
        lj.save("iris.npz", lj.solve(lj.FisherDiscriminant(4, 3), X, y).model)
        labels = lj.load("iris.npz").predict(X)
        ```
    """
    with Path(path).open("rb") as file:
        try:
            return _read(file, like)
        except _Refused as refusal:
            raise ValueError(f"{path} {refusal}") from None
        except _UNREADABLE as error:
            raise ValueError(f"{path} is damaged or cut short: {error!r}") from error


def _is_ours(value: Any) -> bool:
    return _classes().get(type(value).__name__) is type(value)


def _fields(cls: Any) -> dict[str, bool]:
    """The fields of a named tuple or a module, and whether a file must have each."""
    if issubclass(cls, tuple):
        return dict.fromkeys(cls._fields, True)  # pyright: ignore[reportAttributeAccessIssue]
    fields = (field for field in dataclasses.fields(cls) if field.name != "_names")
    return {field.name: field.default is dataclasses.MISSING for field in fields}


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _named_leaves(value: Any) -> tuple[dict[str, Any], Any]:
    """The leaves of a user's pytree, with linjax's modules left whole, and its structure."""
    leaves, structure = jax.tree.flatten_with_path(value, is_leaf=_is_ours)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}, structure


def _describe(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    """The header's entry for `value`. Its arrays go into `arrays`, named from `name` on."""
    if _is_plain(value):
        return value
    if eqx.is_array(value):
        return _describe_array(value, name, arrays)
    if type(value) is tuple:
        return [_describe(item, f"{name}[{i}]", arrays) for i, item in enumerate(value)]
    if isinstance(value, Loss):
        return {"loss": value.name, "parameters": value.parameters}
    if _is_ours(value):
        fields = {
            key: _describe(getattr(value, key), f"{name}.{key}", arrays)
            for key in _fields(type(value))
        }
        names = getattr(value, "feature_names", None)
        named = {} if names is None else {"feature_names": names}
        return {"class": type(value).__name__, "fields": fields, **named}
    leaves = {} if jax.tree_util.all_leaves([value]) else _named_leaves(value)[0]
    described = {key: _describe(leaf, name + key, arrays) for key, leaf in leaves.items()}
    return {"custom": type(value).__name__, "leaves": described}


def _describe_array(value: Any, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = _describe_array(jax.random.key_data(value), name, arrays)
        return data | {"key": str(jax.random.key_impl(value))}
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"{name} holds Python objects, which can't be saved without pickle.")
    # NumPy's format has no bfloat16 and the like, so their bits go as integers.
    arrays[name] = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return {"array": name, "dtype": array.dtype.name, "shape": array.shape}


def _read(file: BinaryIO, like: Any) -> Any:
    foreign = _Refused("is not a linjax model: it is a foreign file, which save didn't write.")
    if not _ZIP_START.startswith(file.read(len(_ZIP_START))):
        raise foreign
    with zipfile.ZipFile(file) as archive:
        if f"{_HEADER}.npy" not in archive.namelist():
            broken = archive.testzip()
            raise foreign if broken is None else zipfile.BadZipFile(f"Bad entry {broken}")
        header = json.loads(_entry(archive, _HEADER).item())
        if header["format"] != "linjax":
            raise foreign
        if header["version"] > _VERSION:
            raise _Refused(
                f"is from a newer linjax: it has format version {header['version']}, and this "
                f"linjax reads up to version {_VERSION}. Upgrade linjax."
            )
        return _build(header["model"], "model", archive, like)


def _entry(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """One array, parsed only once its checksum has passed."""
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _build(node: Any, name: str, archive: zipfile.ZipFile, like: Any) -> Any:
    """The value that a header's entry describes. `like` is what the template has in its place."""
    if _is_plain(node):
        return node
    if isinstance(node, list):
        likes = like if isinstance(like, tuple) and len(like) == len(node) else [None] * len(node)
        return tuple(_build(item, f"{name}[{i}]", archive, likes[i]) for i, item in enumerate(node))
    if "array" in node:
        return _build_array(node, archive)
    if "loss" in node:
        return (
            named(node["loss"])(*node["parameters"]) if node["parameters"] else named(node["loss"])
        )
    if "custom" in node:
        return _build_custom(node, name, archive, like)
    if node["class"] not in _classes():
        raise _Refused(f"holds a {node['class']}, so it is foreign or from a newer linjax.")
    cls, fields = _classes()[node["class"]], node["fields"]
    if like is not None and type(like) is not cls:
        raise _unlike(name, f"a {cls.__name__}", f"a {type(like).__name__}")
    declared = _fields(cls)
    if not {key for key in declared if declared[key]} <= set(fields) <= set(declared):
        raise LookupError(f"{cls.__name__} doesn't have the fields {list(fields)}")
    values = {
        key: _build(entry, f"{name}.{key}", archive, getattr(like, key, None))
        for key, entry in fields.items()
    }
    if issubclass(cls, tuple):
        return cls(**values)
    module = object.__new__(cls)  # Its constructor takes sizes, and makes a starting point.
    if isinstance(module, AbstractModel):
        module.__setstate__(values)
        return module._named(node.get("feature_names"))
    vars(module).update(values)
    return module


def _build_array(node: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    array, dtype = _entry(archive, node["array"]), jnp.dtype(node["dtype"])
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    array = array.view(dtype) if dtype.isbuiltin == 2 else array
    if (array.dtype, list(array.shape)) != (dtype, node["shape"]):
        raise ValueError(f"{node['array']} is not the array that the header describes")
    if "key" in node:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=node["key"])
    return jax.device_put(array) if jax.dtypes.canonicalize_dtype(dtype) == dtype else array


def _build_custom(node: dict[str, Any], name: str, archive: zipfile.ZipFile, like: Any) -> Any:
    """A user's module or function: `like`, with the file's leaves."""
    if like is None:
        raise _Refused(
            f"holds a {node['custom']} as {name}, and a file holds no code. Pass like=, a model of "
            "the same structure."
        )
    if type(like).__name__ != node["custom"] and node["leaves"]:
        raise _unlike(name, f"a {node['custom']}", f"a {type(like).__name__}")
    if jax.tree_util.all_leaves([like]) and not node["leaves"]:
        return like
    templates, structure = _named_leaves(like)
    if list(templates) != list(node["leaves"]):
        raise _unlike(name, f"the leaves {list(node['leaves'])}", str(list(templates)))
    leaves = []
    for key, template in templates.items():
        leaves.append(_build(node["leaves"][key], name + key, archive, template))
        found, expected = (getattr(leaf, "shape", ()) for leaf in (leaves[-1], template))
        if found != expected:
            raise _unlike(name + key, f"shape {found}", str(expected))
    return jax.tree.unflatten(structure, leaves)


def _unlike(name: str, found: str, expected: str) -> _Refused:
    return _Refused(f"doesn't match like: at {name} it has {found}, and like has {expected}.")
