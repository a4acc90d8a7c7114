"""The import of optional dependencies."""

import importlib.util


def require_extra(extra: str, module: str, package: str) -> None:
    """Raise `ImportError`, naming the extra to install, if `module` is absent."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f'linjax.{extra} needs {package}. Install it with: pip install "linjax[{extra}]"',
            name=module,
        )
