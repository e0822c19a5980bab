"""Fast custom kernels for PyTorch and ExecuTorch. Importing this registers ``torch.ops.opkiln``."""

import importlib as _importlib
import typing as _typing

from opkiln import _integrations
from opkiln._base.process import is_the_command as _is_the_command
from opkiln._version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from opkiln import families as families
    from opkiln import passes as passes
    from opkiln import testing as testing
    from opkiln import vision as vision
    from opkiln._public import *  # noqa: F403


def _import_public_names() -> None:
    module = _importlib.import_module("opkiln._public")
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name in ("families", "passes", "testing", "vision"):
        public[name] = _importlib.import_module(f"opkiln.{name}")
    globals().update(public, __all__=["__version__", *sorted(public)])


def __getattr__(name: str) -> _typing.Any:
    if not name.startswith("_") and "__all__" not in globals():
        _import_public_names()
    # TransformersConfig and TorchaoConfig import their libraries, so they wait for their first use.
    return globals()[name] if name in globals() else _integrations.find_config(name)


# torch takes seconds to import, so each subcommand imports only what it needs.
if not _is_the_command():
    _import_public_names()
_integrations.register_with_transformers()
