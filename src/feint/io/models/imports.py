"""A private namespace for the modules that a user's script imports from its own directory.

Two scripts may each have a `layers.py`, and so may the host program. A script's modules are in `sys.modules`, and its
directory on `sys.path`, only while it is loaded or one of its `import` statements runs.
"""

import builtins
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from feint.io.fingerprint import is_users

_LOCK = threading.RLock()
_CLASS_SCOPES = weakref.WeakKeyDictionary[type, weakref.ref["ImportScope"]]()


class ImportScope:
    """The modules and search path of one script. While active, it is also a finder on `sys.meta_path`."""

    def __init__(self, directory: Path | None = None) -> None:
        self._search_path = [] if directory is None else [str(directory)]
        self.modules: dict[str, ModuleType] = {}
        self._is_local: dict[str, bool] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._active_thread: int | None = None

    def run_source(self, source: bytes, path: Path) -> ModuleType:
        script = ModuleType(f"feint_script_{path.stem}")
        vars(script).update(__file__=str(path.resolve()), __builtins__=self._builtins)
        self.modules[script.__name__] = script
        with self.activate():
            exec(compile(source, str(path.resolve()), "exec"), vars(script))
        return script

    @contextmanager
    def activate(self) -> Iterator[None]:
        with _LOCK:
            if self._active_thread is not None:
                yield
                return
            host_path, packages = list(sys.path), {name.partition(".")[0] for name in self.modules}
            loaded = {name.partition(".")[0] for name in list(sys.modules)}
            packages |= set(filter(self._shadows_host_module, loaded))
            hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
            host_names = set(sys.modules)
            sys.modules.update(self.modules)
            sys.path[:0] = self._search_path
            # After the finders of built-in and frozen modules.
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._active_thread = threading.get_ident()
            try:
                yield
            finally:
                self._active_thread = None
                sys.meta_path.remove(self)
                # The script may have extended sys.path itself.
                self._search_path = list(
                    dict.fromkeys([*self._search_path, *(p for p in sys.path if p not in host_path)])
                )
                self._is_local.clear()
                added = sys.modules.keys() - host_names
                packages |= {name for name in added if "." not in name and self._owns(sys.modules[name])}
                self.modules = {name: sys.modules.pop(name) for name in added if name.partition(".")[0] in packages}
                sys.modules.update(hidden)
                sys.path[:] = host_path
                self._register_classes()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Give the user's source files this scope's `__import__`, for the imports inside their functions."""
        spec = PathFinder.find_spec(name, path) if threading.get_ident() == self._active_thread else None
        if spec is None or type(spec.loader) is not SourceFileLoader or not _is_user_file(spec.loader.path):
            return None
        spec.loader = _ScopedLoader(name, spec.loader.path, self._builtins)
        return spec

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        full_name = resolve_name("." * level + name, globals["__package__"]) if level else name
        package = full_name.partition(".")[0]
        # An import statement in a forward pass runs on every call, and activation takes milliseconds.
        module = self.modules.get(full_name) if self._active_thread is None else None
        if module is not None and all(hasattr(module, attribute) for attribute in fromlist or ()):
            return module if fromlist else self.modules[package]
        if package not in self._is_local:
            self._is_local[package] = package in self.modules or (
                self._shadows_host_module(package) if package in sys.modules else self._find_local(package) is not None
            )
        if not self._is_local[package]:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.activate():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _find_local(self, package: str) -> ModuleSpec | None:
        is_reserved = package in ("feint", "__main__") or package in sys.stdlib_module_names
        return None if is_reserved else PathFinder.find_spec(package, self._search_path)

    def _shadows_host_module(self, package: str) -> bool:
        """Whether the script has its own `package`, which is not the one that the host has imported."""
        if (spec := self._find_local(package)) is None:
            return False
        if spec.origin is None:  # a directory with no __init__.py may hold only data
            return is_users(package)
        host_file = getattr(sys.modules.get(package), "__file__", None)
        return _is_user_file(spec.origin) and (
            not host_file or Path(host_file).resolve() != Path(spec.origin).resolve()
        )

    def _owns(self, module: Any) -> bool:
        spec = getattr(module, "__spec__", None)
        if spec is None or (local := self._find_local(spec.name)) is None:
            return False
        return local.origin == spec.origin and _is_user_file(spec.origin or "")

    def _register_classes(self) -> None:
        for name, module in self.modules.items():
            for value in list(getattr(module, "__dict__", {}).values()):
                if isinstance(value, type) and value.__module__ == name:
                    _CLASS_SCOPES[value] = weakref.ref(self)


class _ScopedModule(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """By value, since in another process its name would import another module, or none."""
        state = {
            key: value for key, value in vars(self).items() if key not in ("__builtins__", "__loader__", "__spec__")
        }
        return _make_module, (self.__name__,), state


def _make_module(name: str) -> ModuleType:
    return ModuleType(name)


class _ScopedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, scoped_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = scoped_builtins

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _ScopedModule(spec.name)
        vars(module)["__builtins__"] = self._builtins
        return module


def find_scope(value: Any) -> ImportScope:
    """The scope in which a module, class or function was defined: an empty one if it is the host's."""
    if isinstance(value, type):
        if (reference := _CLASS_SCOPES.get(value)) and (scope := reference()):
            return scope
        value = next((member for member in vars(value).values() if hasattr(member, "__globals__")), None)
    namespace = vars(value) if isinstance(value, ModuleType) else getattr(value, "__globals__", {})
    scoped_builtins = namespace.get("__builtins__")
    owner = getattr(scoped_builtins.get("__import__"), "__self__", None) if isinstance(scoped_builtins, dict) else None
    return owner if isinstance(owner, ImportScope) else ImportScope()


def is_scoped(value: Any) -> bool:
    """Whether a script defined `value`. The host may have a library with the name of the script's module."""
    return bool(find_scope(value).modules)


def _is_user_file(path: str) -> bool:
    return not path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
