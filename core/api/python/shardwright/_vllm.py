"""The entry point by which vLLM gets `--load-format shardwright`.

Every process of vLLM runs this, whatever its load format. Importing vLLM's loaders takes seconds, and most processes
need none, so each change waits until vLLM itself imports the module that it is for.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LOAD_FORMAT = "shardwright"


class _AfterImport:
    """A finder for `sys.meta_path`, which has a module imported as usual and then passes it to `action`."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_finding = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:
            self._action(module)


def _add_loader(loaders: ModuleType) -> None:
    from ._vllm_loader import ShardwrightLoader

    loaders.register_model_loader(LOAD_FORMAT)(ShardwrightLoader)


def _with_files(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def create(arguments: Any, *others: Any, **keywords: Any) -> Any:
        if str(arguments.load_format).lower() == LOAD_FORMAT:
            from ._vllm_settings import point_at_files

            point_at_files(arguments)
        return method(arguments, *others, **keywords)

    return create


def _add_files(engine: ModuleType) -> None:
    """vLLM reads the config long before it makes a loader, and has no hook there."""
    for name in ("create_engine_config", "create_model_config"):
        setattr(engine.EngineArgs, name, _with_files(getattr(engine.EngineArgs, name)))


@functools.cache
def register() -> None:
    for name, action in [("vllm.engine.arg_utils", _add_files), ("vllm.model_executor.model_loader", _add_loader)]:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            finder: Any = _AfterImport(name, action)
            sys.meta_path.insert(0, finder)
