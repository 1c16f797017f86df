"""The command line. Each command is one call of the Python API."""

import gc
import os
import sys
import warnings

from medtta.cli.commands import app
from medtta.cli.display import error_line
from medtta.errors import MedttaError
from medtta.io.memory import keep_freed_memory


def main() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # PyTorch's threads would spin while a busy core holds one up.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors in huge pages, with far fewer page faults
    keep_freed_memory(256)
    warnings.filterwarnings("ignore", "Nothing to adapt")  # Each scanner's line says so.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="medtta")
    except (MedttaError, OSError) as error:
        error_line(str(error))
        sys.exit(2)
    finally:
        gc.freeze()  # Collecting PyTorch's and MONAI's million objects on the way out would take half a second.
