"""Import, once and before the ranks are forked, the heavy libraries that the program begins by importing."""

import ast
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from rankwise._launch.program import is_python, search_folder

# Importing these reads no rank variable, opens no device and leaves no thread that a fork would lose.
FORK_SAFE = ("torch", "numpy", "transformers")
# These are not safe: DeepSpeed probes its device, Lightning reads the rank, and the others import whichever libraries
# of kernels are installed. Most of their time goes into safe modules, which are imported in their place.
# Lightning imports transformers too, through torchmetrics.
_MODELS = "import torch._dynamo; from transformers import AutoModel, AutoTokenizer"
SUBSTITUTES = {
    "accelerate": "import torch",
    "deepspeed": "import torch._dynamo",
    "lightning": _MODELS,
    "pytorch_lightning": _MODELS,
    "megatron": "import torch._dynamo",
    "peft": _MODELS,
    "trl": _MODELS,
}
# Prefixes of variables that programs often set before their imports, and that importing FORK_SAFE does not read.
UNREAD_VARIABLES = ("DS_", "MASTER_ADDR", "MASTER_PORT", "TOKENIZERS_PARALLELISM")
# A statement that mentions one of these names may change what a later import does, so preloading stops at it. Reading a
# variable is exempt, because most programs read their rank.
BARRIERS = frozenset({"environ", "putenv", "load_dotenv", "addsitedir", "modules"})

Import = ast.Import | ast.ImportFrom


def _source_of(module: str, folder: Path) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()), None)


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _mapping_read_by(node: ast.AST) -> ast.expr | None:
    """The `x` of a read such as `x[key]`, `x.get(key)` or `key in x`."""
    match node:
        case ast.Subscript(value=mapping, ctx=ast.Load()) | ast.Attribute(value=mapping, attr="get"):
            return mapping
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[mapping]):
            return mapping
    return None


def _mapping_harmlessly_set_by(node: ast.AST) -> ast.expr | None:
    """The `x` of `x[key] = ...` or `x.setdefault(key, ...)`, if the key is one of UNREAD_VARIABLES."""
    match node:
        case (
            ast.Subscript(value=mapping, slice=ast.Constant(value=str(key)))
            | ast.Call(func=ast.Attribute(value=mapping, attr="setdefault"), args=[ast.Constant(value=str(key)), *_])
        ):
            return mapping if key.startswith(UNREAD_VARIABLES) else None
    return None


def _is_barrier(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    nodes = set(ast.walk(statement))
    mappings = (_mapping_read_by(node) or _mapping_harmlessly_set_by(node) for node in nodes)
    harmless = {mapping for mapping in mappings if mapping and _name_of(mapping) == "environ"}
    names = {_name_of(node) for node in nodes - harmless}
    return bool(names & BARRIERS) or {"sys", "path"} <= names


def _imports(file: Path, root: Path, seen: set[Path]) -> Iterator[Import | str | None]:
    """The top-level imports of libraries in order, through the program's own modules, or their substitutes.

    None is a barrier.
    """
    seen.add(file)
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Import):
            folder, names = root, [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            folder = file.parents[statement.level - 1] if statement.level else root
            names = [statement.module] if statement.module else [alias.name for alias in statement.names]
        else:
            if _is_barrier(statement):
                yield None
            continue
        own = [source for name in names if (source := _source_of(name, folder))]
        for source in own:
            if source not in seen:
                yield from _imports(source, root, seen)
        libraries = [name.partition(".")[0] for name in names] if not own and folder == root else []
        if libraries and all(library in FORK_SAFE for library in libraries):
            yield statement
        yield from (SUBSTITUTES[name] for name in libraries if name in SUBSTITUTES and find_spec(name))


@contextlib.contextmanager
def leaving_no_files() -> Iterator[None]:
    """The server has no sandbox, and importing torch._dynamo makes a cache folder. Each rank makes its own instead."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    was_set, started = variable in os.environ, time.time()
    yield
    if not was_set and (folder := os.environ.pop(variable, None)):
        with contextlib.suppress(OSError):
            if os.stat(folder).st_mtime >= started:
                os.rmdir(folder)
    tempfile.tempdir = None


@contextlib.contextmanager
def starting_no_driver() -> Iterator[None]:
    """Some libraries ask for CUDA when they are imported. With this variable PyTorch answers without starting it."""
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    yield
    if not was_set:
        del os.environ[variable]


def has_started_driver() -> bool:
    """Whether a fork of this process could not use its accelerator. Only a fork can tell."""
    torch = sys.modules.get("torch")
    if torch is None or (accelerator := torch._C._accelerator_getAccelerator()) is None:
        return False
    if (child := os.fork()) == 0:
        os._exit(getattr(getattr(torch, accelerator.type, None), "_is_in_bad_fork", bool)())
    return os.waitpid(child, 0)[1] != 0


def preload(command: Sequence[str]) -> None:
    """Import the libraries of `command`. Errors are ignored, because the ranks meet them again and report them."""
    if not is_python(command):
        return
    root = Path(search_folder(command))
    main: Path | None = Path(os.path.realpath(command[0]))
    if command[0] == "-m":
        names = (f"{command[1]}.__main__", command[1])
        found = ((folder, _source_of(name, folder)) for folder in [root, *map(Path, sys.path)] for name in names)
        root, main = next((pair for pair in found if pair[1]), (root, None))
    if main is None:
        return
    seen: set[Path] = set()
    with contextlib.suppress(Exception):
        for statement in _imports(main, root, seen):
            if statement is None:
                return
            if isinstance(statement, str):
                with contextlib.suppress(ImportError):  # Lightning does not need transformers.
                    exec(statement, {})
            else:
                exec(compile(ast.Module([statement], []), str(main), "exec"), {})
        # The first optimizer imports torch._dynamo, which takes as long as importing torch.
        if "torch" in sys.modules and any(b"optim" in file.read_bytes() for file in seen):
            import torch._dynamo  # noqa: F401
