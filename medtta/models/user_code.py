"""Importing a Python file of the user's."""

import importlib.util
import sys
from pathlib import Path

from medtta.errors import MedttaError, one_line
from medtta.io.text import digest


def import_file(file: Path, kind: str) -> str:
    """Returns the module's name, which follows from its text, so that a hash of what it defines does."""
    try:
        name = f"{kind}_{digest(file.read_bytes().hex())}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader, "it is no Python file"
            if (folder := str(file.resolve().parent)) not in sys.path:  # For the modules beside it
                sys.path.append(folder)
            try:
                spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
            except BaseException:
                del sys.modules[name]
                raise
    except Exception as error:  # Whatever the file raises.
        raise MedttaError(f"can't import the {kind} in {file}: {one_line(error)}") from error
    return name
