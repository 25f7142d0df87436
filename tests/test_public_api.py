"""Other programs are written against these names and signatures.

After adding one, run `python -m tests.test_public_api`. A line that it changes or removes in
public_api.txt may break such a program.
"""

import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import seqfuse.compat

PINNED = Path(__file__).with_name("public_api.txt")
INTERNAL = (".extra_repr", ".name_of", ".project", "CrossAttention.attend")  # methods
MODULES = [
    "seqfuse",
    "seqfuse.nn",
    "seqfuse.integrations.diffusers",
    *(module.name for module in pkgutil.iter_modules(seqfuse.compat.__path__, "seqfuse.compat.")),
]


class Named(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, and with classes and functions by name: no torch version changes it."""
    parameters = [
        one.replace(annotation=one.empty, default=Named(one.default.__name__))
        if one.default is not one.empty and hasattr(one.default, "__name__")
        else one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("seqfuse")


def describe(path, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield path + signature(value)
    elif inspect.ismodule(value):
        yield path
    elif isinstance(value, enum.EnumType):
        yield from (f"{path}.{member.name}" for member in value)
    else:
        kind = value if inspect.isclass(value) else type(value)
        built_here = value is kind and is_ours(kind.__init__)
        yield path + (signature(kind) if built_here else "")
        names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
        for name in sorted(name for name in names if not name.startswith("_")):
            method = getattr(value, name, None)
            if inspect.isroutine(method) and not method.__qualname__.endswith(INTERNAL):
                yield f"{path}.{name}{signature(method)}"


def public_api():
    return [
        line
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures_are_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
