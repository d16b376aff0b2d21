"""Collecting a run's source code: the script, and every project or user module that it imports."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path

from three_dreamers.files import hash_contents

Sources = dict[str, bytes]  # by path within source/

ENTRY_POINT = re.compile(r"\w+(\.\w+)*:\w+")  # a Gymnasium entry point
PROJECT_MODULES = {"three_dreamers", "common", "dreamerv3", "tasksense", "ne_dreamer"}  # even if installed
LIBRARY_MODULES = {"torch", "numpy", "dm_control", "mujoco", "gymnasium", "tyro", "tensorboard"}  # never collected

parse_code = functools.lru_cache(maxsize=100)(ast.parse)  # each file is parsed for its imports, and for its digest


def collect_sources(script: Path) -> Sources:
    if not script.is_file():  # Args was defined in a notebook
        return collect_imports(["common"])
    code = script.read_bytes()
    return {script.name: code} | collect_imports(list_imports(code, package=""))


def collect_imports(modules: Iterable[str]) -> Sources:
    """Return the local sources of modules and of their imports, found statically so that every process agrees."""
    sources = {}
    queue = list(modules)
    seen = set()
    while queue:
        name = queue.pop()
        if name in seen:
            continue
        seen.add(name)
        queue += filter(None, [name.rpartition(".")[0]])  # its parent package is imported first
        spec = find_local_module(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            is_package = spec.submodule_search_locations is not None
            path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            sources[path] = Path(spec.origin).read_bytes()
            queue += list_imports(sources[path], spec.parent or "")
    return sources


@functools.cache
def list_imports(code: bytes, package: str) -> list[str]:
    """Return every name that code, in package, may import. `from a import b` gives a.b, even if b is no module."""
    names = []
    for node in ast.walk(parse_code(code)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and ENTRY_POINT.fullmatch(node.value):
            names.append(node.value.partition(":")[0])
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import, where there is no package
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def find_local_module(name: str) -> ModuleSpec | None:
    """Find module name without importing it. Return None if it is missing or belongs to an installed library."""
    top, *submodules = name.split(".")
    if top in sys.stdlib_module_names | LIBRARY_MODULES | {"__main__"}:
        return None
    spec = None
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(top)
    spec = spec or importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])  # as gym/module:Id does
    for submodule in submodules:
        if not spec or not spec.submodule_search_locations:
            return None
        directories = list(spec.submodule_search_locations)
        full_name = f"{spec.name}.{submodule}"
        spec = importlib.machinery.PathFinder.find_spec(submodule, directories)
        if spec:
            spec.submodule_search_locations = spec.submodule_search_locations and list(spec.submodule_search_locations)
            spec.name = full_name
    installed = spec and spec.origin and {"site-packages", "dist-packages"} & set(Path(spec.origin).parts)
    return None if installed and top not in PROJECT_MODULES else spec


def read_sources(directory: Path) -> Sources:
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.py")}


def write_sources(directory: Path, sources: Sources) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    for name, code in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(code)


def hash_sources(sources: Sources) -> str:
    """Return a digest of the syntax trees of sources. Comments, docstrings and formatting do not affect it."""
    return hash_contents(normalize_code(sources[name]) for name in sorted(sources))


@functools.cache
def normalize_code(code: bytes) -> bytes:
    try:
        return serialize_node(parse_code(code)).encode()
    except SyntaxError:  # a stored run may use the syntax of a newer Python
        return code


def serialize_node(node: object) -> str:
    """Like ast.dump, but without docstrings, `pass`, and empty or zero fields, which each Python version adds to."""
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return ""
    if isinstance(node, list):
        return ",".join(filter(None, map(serialize_node, node)))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: serialize_node(value) for name, value in ast.iter_fields(node) if value or name == "value"}
    return type(node).__name__ + "".join(f"({name}={text})" for name, text in fields.items() if text)
