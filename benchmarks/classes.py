"""Every class but the lungs, from the command line, scored by tools/score_classes.py. Parts are MODEL:METHOD."""

import subprocess
import sys
import time

from common import TOOLS, Bench, row

sys.path.insert(0, str(TOOLS))
from score_classes import cases, summary

EXPORTS = {
    "bones": ("jsrt", "jsrt_bedside", "jsrt_flat", "wingspan_test"),
    "findings": ("infection", "infection_bedside", "infection_flat"),
}
MODELS = {
    "stock_clavicles": "bones",
    "stock_clavicles_softmax": "bones",
    "stock_no_lungs": "bones",
    "stock_infection": "findings",
}
RUNS = [f"{model}:{method}" for model in MODELS for method in ("none", "auto")]

if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row("model", "method", "class", "site", "Dice", "accepted", "bad among accepted", "false alarms")
    for model, method in (part.split(":") for part in bench.parts(RUNS)):
        export, out = bench.export(MODELS[model], EXPORTS[MODELS[model]]), bench.fresh(f"runs/{model}-{method}")
        command = ["adapt", export / "dicom", "--out", out, "--model", bench.model(model), "--method", method]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "medtta", *command], check=True, capture_output=True)
        seconds, found = time.perf_counter() - started, cases(out, export)
        for name, scanner in sorted({(it.name, it.scanner) for it in found}):
            figures = summary([it for it in found if (it.name, it.scanner) == (name, scanner)])
            row(model, method, name, scanner.split()[1], *figures.values())
        row(model, method, f"{seconds:.0f} s")
