"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Input = Annotated[Path, Argument(help="A folder of radiographs, with its subfolders; or one file; or a zip archive.")]
RunFolder = Annotated[Path, Argument(help="A run folder, made by `medtta adapt`.")]
StateFolder = Annotated[Path, Argument(help="The folder given to --state.")]
Labels = Annotated[Path, Option(help="A folder of masks, or what CVAT, labelme or a COCO tool exported.")]
Ignore = Annotated[Path | None, Option(help="A folder of masks of the pixels to leave out of the score.")]
Model = Annotated[
    str,
    Option(help="The path of your model; or the built-in default (lungs) or anatomy (each lung and the heart)."),
]
Trust = Annotated[bool, Option("--trust-model", help="Let the model's own Python code run, with your rights.")]
Config = Annotated[Path | None, Option(help="A YAML file of settings. Options override it.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA where there is one.")]
Tags = Annotated[str | None, Option(help="The DICOM keywords that name a scanner, with commas between.")]
Table = Annotated[Path | None, Option(help="A CSV that gives each file's scanner, in the columns file and scanner.")]
Method = Annotated[
    str | None, Option(help="auto (the default), input, none, adabn, tent, sar, itta, or FILE.py:CLASS.")
]
Formats = Annotated[str | None, Option(help="Any of png (the default), nifti, seg, overlay and crop, with commas.")]
Threshold = Annotated[float | None, Option(help="The lowest confidence to accept; 0.91 unless calibrated.")]
Classes = Annotated[
    str | None,
    Option(help="The classes that must be trusted for a study to be accepted, with commas between. By default, all."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, for scripts.")]
Reviewer = Annotated[str | None, Option(help="The name to record. By default, the account's.")]
