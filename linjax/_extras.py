"""What the public packages share: the import of optional dependencies, and classes' names."""

import importlib.util
from typing import Any


def require_extra(extra: str, module: str, package: str) -> None:
    """Raise `ImportError`, naming the extra to install, if `module` is absent."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f'linjax.{extra} needs {package}. Install it with: pip install "linjax[{extra}]"',
            name=module,
        )


def publish(package: dict[str, Any]) -> None:
    """Give a package's public classes its name, so that their pickles outlive a move of file."""
    for name in package["__all__"]:
        if isinstance(package[name], type):
            package[name].__module__ = package["__name__"]
