"""Finds what a directory of C includes, from the compiler's dependency output, and what it calls,
from the symbols of its object files. The rules are in tests/e2e/test_layers.py."""
import dataclasses
import functools
import graphlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

TOP_DIRECTORIES = ("common", "proxy", "preload")


@dataclasses.dataclass(frozen=True)
class ExternalDependency:
    """Something outside the project that only some layers may use."""

    headers: str  # a pattern for the end of their paths
    libraries: tuple = ()  # every symbol of these shared libraries belongs to it
    functions: str = ""  # and these of the C library


@dataclasses.dataclass(frozen=True)
class Layer:
    """`uses` names the layers that this one may include and call, and `dependencies` the external
    ones. Of `headers`, which belong to other layers, it may use the declarations but no symbol."""

    uses: str = ""
    dependencies: str = ""
    headers: str = ""


def _run_and_get_output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _normalize_symbol(symbol):
    """Without its version, and without what fortifying or a 64-bit time_t adds."""
    return re.sub(r"^__(\w+?)(_chk|_time64|64)$", r"\1", symbol.partition("@")[0])


@functools.cache
def _list_symbols(dependency):
    symbols = set(dependency.functions.split())
    for library in dependency.libraries:
        path = _run_and_get_output("cc", f"-print-file-name=lib{library}.so").strip()
        listing = _run_and_get_output("nm", "-P", "--dynamic", "--defined-only", path)
        symbols |= {_normalize_symbol(line.split()[0]) for line in listing.splitlines()}
    return symbols


def find_objects(build):
    """The object file of each source, from a build directory's compile_commands.json."""
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        output = Path(entry["directory"], words[words.index("-o") + 1])
        objects.setdefault(Path(entry["directory"], entry["file"]).resolve(), output)
    return objects


class SourceTree:
    """Each directory with C files in common/, proxy/ and preload/ is a layer. Each `find_` method
    returns a list of violations."""

    def __init__(self, root, objects, layers, dependencies):
        self._root, self._objects = root, objects
        self._layers, self._dependencies = layers, dependencies
        files = (path for top in TOP_DIRECTORIES for path in (root / top).rglob("*.[ch]"))
        self.directories = {self._format_path(path.parent): path.parent for path in sorted(files)}

    def find_bad_includes(self, name):
        return sorted(
            {
                f"{self._format_path(source)} sees {what}"
                for source, headers in self._list_includes(name)
                for header in headers
                if (what := self._describe_forbidden_header(name, header))
            }
        )

    def find_bad_calls(self, name):
        layer = self._layers[name]
        forbidden = {
            symbol: f"{other}/"
            for symbol, source in self._list_definitions(name).items()
            if (other := self._get_layer(source)) not in (name, *layer.uses.split())
        }
        for label, dependency in self._dependencies.items():
            if label not in layer.dependencies.split():
                forbidden |= dict.fromkeys(_list_symbols(dependency), label)
        return sorted(
            f"{self._format_path(source)} calls {symbol} of {forbidden[symbol]}"
            for source, (_, needed) in self._symbols[name].items()
            for symbol in needed & forbidden.keys() - self._list_defined_symbols(name)
        )

    def find_cycles(self, name):
        """The first that is found. Taking a function's address counts as calling it."""
        sources = self._symbols[name]
        callees = {
            source.name: [other.name for other in sources if needed & sources[other][0]]
            for source, (_, needed) in sources.items()
        }
        try:
            graphlib.TopologicalSorter(callees).prepare()
        except graphlib.CycleError as error:
            return [f"{name}/ has a cycle: {' -> '.join(reversed(error.args[1]))}"]
        return []

    def _format_path(self, path):
        return str(path.relative_to(self._root)).removeprefix("proxy/")

    def _get_layer(self, path):
        return self._format_path(path.parent)

    def _list_includes(self, name):
        """Each file of the layer, with every header that it reaches."""
        files = sorted(self.directories[name].glob("*.[ch]"))
        top = "preload" if name.startswith("preload/") else "proxy"
        flags = ["-std=c23", "-D_GNU_SOURCE", f"-I{self._root}/{top}", f"-I{self._root}"]
        for rule in (
            _run_and_get_output("cc", "-M", "-w", *flags, *files).replace("\\\n", "").splitlines()
        ):
            _, source, *headers = shlex.split(rule)
            yield Path(source), {Path(header).resolve() for header in headers}

    def _describe_forbidden_header(self, name, header):
        layer = self._layers[name]
        if self._root in header.parents:
            allowed = self._get_layer(header) in (name, *layer.uses.split())
            return (
                None
                if allowed or self._format_path(header) in layer.headers.split()
                else self._format_path(header)
            )
        for label, dependency in self._dependencies.items():
            if label not in layer.dependencies.split() and re.search(
                f"/({dependency.headers})$", str(header)
            ):
                return f"a header of {label}"
        return None

    @functools.cached_property
    def _symbols(self):
        """By layer and source: the symbols that it defines, and those that it needs."""
        return {
            name: {source: self._read_object(source) for source in sorted(directory.glob("*.c"))}
            for name, directory in self.directories.items()
        }

    def _read_object(self, source):
        if source not in self._objects or not self._objects[source].exists():
            pytest.fail(f"{self._format_path(source)} has not been built", pytrace=False)
        defined, needed = set(), set()
        for line in _run_and_get_output(
            "nm", "-P", "--extern-only", self._objects[source]
        ).splitlines():
            symbol, kind = line.split()[:2]
            (needed if kind in "Uwv" else defined).add(_normalize_symbol(symbol))
        return defined, needed

    def _list_defined_symbols(self, name):
        return {symbol for defined, _ in self._symbols[name].values() for symbol in defined}

    def _list_definitions(self, caller):
        """The symbols that the layer `caller` could link with. The proxy never links with preload/,
        whose wrappers have the C library's names."""
        return {
            symbol: source
            for name, sources in self._symbols.items()
            if caller.startswith("preload/") or not name.startswith("preload/")
            for source, (defined, _) in sources.items()
            for symbol in defined
        }
