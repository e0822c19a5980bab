"""Plug-ins for libraries that take seconds to import, so ``import opkiln`` doesn't."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUGIN = f"{__name__}.for_transformers"
# For each of these modules of transformers, ours that extends it.
_PLUGINS = {
    "transformers.quantizers.auto": _PLUGIN,
    "transformers.modeling_utils": f"{__name__}.pretrained_model",
}
_CONFIGS = {"TransformersConfig": _PLUGIN, "TorchaoConfig": f"{__name__}.for_torchao"}


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    """Loads each plug-in as soon as transformers has loaded the module that it extends."""

    _is_searching = False

    def find_spec(self, name: str, _path: Any, _target: Any = None) -> ModuleSpec | None:
        if name not in _PLUGINS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                importlib.import_module(_PLUGINS[name])

        spec.loader.exec_module = execute_and_register
        return spec


def register_with_transformers() -> None:
    sys.meta_path.insert(0, _RegisterOnImport())
    for name, plugin in _PLUGINS.items():
        if name in sys.modules:
            importlib.import_module(plugin)


def find_config(name: str) -> Any:
    if name not in _CONFIGS:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(_CONFIGS[name]), name)
