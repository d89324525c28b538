"""Prints the Python package's public names and signatures, a fact on each line.

It reads the sources and the extension's stub, so it needs no build and no framework. The Python
suite checks the stub against the extension.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(sys.argv[1])


@cache
def body(module: Path) -> list[ast.stmt]:
    files = module / "__init__.py", module.with_suffix(".py"), module.with_suffix(".pyi")
    return ast.parse(next(file for file in files if file.exists()).read_text()).body


def name_of(node: ast.stmt) -> str:
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def find(module: Path, name: str) -> Iterator[tuple[Path, ast.stmt]]:
    """The definitions of a name, followed through the package's own imports."""
    for node in body(module):
        if name_of(node) == name:
            yield module, node
        elif isinstance(node, ast.ImportFrom) and node.level and node.module:
            package = module.parents[node.level - 2] if node.level > 1 else module
            package = package if module.is_dir() else package.parent
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    yield from find(package / node.module, alias.name)


def annotated(path: str, module: Path, annotation: ast.expr | None) -> Iterator[str]:
    """The words of an annotation's literals, and the keys of its typed dictionaries."""
    for node in ast.walk(annotation) if annotation else ():
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal":
            words = (it.value for it in ast.walk(node) if isinstance(it, ast.Constant))
            yield from (f"{path} may be {word!r}" for word in words)
        elif isinstance(node, ast.Name) and node.id.startswith("_"):
            for home, found in find(module, node.id):
                if isinstance(found, ast.ClassDef):
                    for key in (it for it in found.body if isinstance(it, ast.AnnAssign)):
                        yield from describe(f"{path}.{name_of(key)}", home, key)
                    for base in found.bases:
                        yield from annotated(path, home, base)
                elif isinstance(found, ast.AnnAssign | ast.Assign):
                    yield from annotated(path, home, found.value)


def signature(path: str, module: Path, node: ast.FunctionDef) -> Iterator[str]:
    decorators = {ast.unparse(it) for it in node.decorator_list}
    if any(it.endswith(".setter") for it in decorators):
        yield f"{path} can be set"
        return
    yield from annotated(f"{path} result", module, node.returns)
    if "property" in decorators:
        yield path
        return
    if decorators & {"staticmethod", "classmethod"}:
        yield f"{path} needs no instance"

    args = node.args
    positional = [it for it in args.posonlyargs + args.args if it.arg not in ("self", "cls")]
    padding = [None] * (len(positional) - len(args.defaults))
    defaults = [*padding, *args.defaults, *args.kw_defaults]
    required = []
    for arg, default in zip(positional + args.kwonlyargs, defaults, strict=True):
        if arg in positional:
            yield f"{path}({arg.arg}) is argument {positional.index(arg) + 1}"
        if arg not in args.posonlyargs:
            yield f"{path}({arg.arg}) is a keyword"
        if default is None:
            required.append(arg.arg)
        else:
            yield f"{path}({arg.arg}) defaults to {ast.unparse(default)}"
        yield from annotated(f"{path}({arg.arg})", module, arg.annotation)
    for stars, rest in (("*", args.vararg), ("**", args.kwarg)):
        if rest:
            yield f"{path}({stars})"
            yield from annotated(f"{path}({stars})", module, rest.annotation)
    yield f"{path}() requires only ({', '.join(required)})"


def describe(path: str, module: Path, node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        yield from signature(path, module, node)
        return
    yield path
    if isinstance(node, ast.AnnAssign):
        yield from annotated(path, module, node.annotation)
    elif isinstance(node, ast.ClassDef):
        yield from (f"{path} is a {ast.unparse(base)}" for base in node.bases)
        for member in node.body:
            name = name_of(member)
            if name and (not name.startswith("_") or name.endswith("__")):
                yield from describe(f"{path}.{name}", module, member)


def public(path: str, module: Path) -> Iterator[str]:
    yield path
    for _, names in find(module, "__all__"):
        assert isinstance(names, ast.Assign)
        for name in ast.literal_eval(names.value):
            for home, node in find(module, name):
                yield from describe(f"{path}.{name}", home, node)
    for child in module.iterdir() if module.is_dir() else ():
        is_module = child.suffix == ".py" or (child / "__init__.py").exists()
        if is_module and not child.name.startswith("_"):
            yield from public(f"{path}.{child.stem}", child.with_suffix(""))


print("\n".join(public("hostpin", ROOT / "hostpin")))
