"""Trains two tiny nnU-Nets on phantoms, and keeps their folders and their own predictor's masks beside this file.

Run it from the project's root, in an environment of its own that has nnunetv2: `python -m tests.nnunet.make`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK
from PIL import Image

from medtta.imaging.phantoms import chest

HERE = Path(__file__).parent
TESTS = [((96, 96), 2.0), ((120, 100), 1.6), ((70, 84), 2.5), ((48, 60), 4.0)]
"""Each test picture's shape, and its spacing where the format has one."""
MODELS = {
    "labels": {
        "planner": ("ExperimentPlanner", "nnUNetPlans"),
        "folds": [0, 1],
        "dataset": {"labels": {"background": 0, "lung": 2, "trachea": 1}, "file_ending": ".png"},
    },
    "regions": {
        "planner": ("nnUNetPlannerResEncM", "nnUNetResEncUNetMPlans"),
        "folds": ["all"],
        "dataset": {
            "labels": {"background": 0, "lung": [1, 2], "opacity": [1]},
            "regions_class_order": [2, 1],
            "file_ending": ".nii.gz",
        },
    },
}


def phantom(name, seed, shape):
    picture, lungs = chest(seed, shape)
    rows, columns = np.indices(shape) / np.array(shape)[:, None, None]
    if name == "labels":
        other = (abs(columns - 0.5) < 0.035) & (rows > 0.08) & (rows < 0.35)
    else:
        other = lungs & (np.hypot(rows - 0.42, columns - (0.3, 0.7)[seed % 2]) < 0.09)
    picture = np.rint(255 * np.where(other, 0.05 if name == "labels" else 1, picture)).astype("u1")
    picture[:, : seed % 3 * 3] = 0  # nnU-Net crops such a border.
    return picture, np.where(other, 1, 2 * lungs).astype("u1")


def write(values, path, spacing):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        return Image.fromarray(values).save(path)
    image = SimpleITK.GetImageFromArray(values[None])
    image.SetSpacing((spacing, spacing, 999))
    SimpleITK.WriteImage(image, path)


def make(work, number, name, planner, folds, dataset):
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    title, ending, cpu = f"Dataset00{number}_{name}", dataset["file_ending"], torch.device("cpu")
    for seed in range(20):
        picture, label = phantom(name, seed, (96, 96))
        write(picture, work / f"raw/{title}/imagesTr/{seed}_0000{ending}", 2.0)
        write(label, work / f"raw/{title}/labelsTr/{seed}{ending}", 2.0)
    described = dataset | {"channel_names": {"0": "X-ray"}, "numTraining": 20}
    (work / f"raw/{title}/dataset.json").write_text(json.dumps(described))
    os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112
    api.extract_fingerprints([number], num_processes=1)
    api.plan_experiments([number], planner[0])
    plans = json.loads((path := work / f"preprocessed/{title}/{planner[1]}.json").read_text())
    plan = plans["configurations"]["2d"]
    plan |= {"patch_size": [64, 64], "batch_size": 4}
    network = plan["architecture"]["arch_kwargs"]
    network |= {key: it[: 3 - ("decoder" in key)] for key, it in network.items() if isinstance(it, list)}
    network |= {"n_stages": 3, "features_per_stage": [6, 10, 10]}
    path.write_text(json.dumps(plans))
    api.preprocess([number], planner[1], ["2d"], [1])

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    for fold in folds:
        trainer = get_trainer_from_args(str(number), "2d", fold, plans_identifier=planner[1], device=cpu)
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 6, 100, 1
        trainer.run_training()
    trained, kept = Path(trainer.output_folder_base), HERE / name
    shutil.rmtree(kept, ignore_errors=True)
    for file in (trained / "plans.json", trained / "dataset.json", *trained.glob("*/checkpoint_final.pth")):
        (target := kept / "model" / file.relative_to(trained)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)

    for seed, (shape, spacing) in enumerate(TESTS, 100):
        write(phantom(name, seed, shape)[0], kept / f"images/{seed}_0000{ending}", spacing)
    (kept / "predicted").mkdir()
    predictor = nnUNetPredictor(device=cpu)
    predictor.initialize_from_trained_model_folder(str(kept / "model"), folds)
    predictor.predict_from_files_sequential(str(kept / "images"), str(kept / "predicted"))
    for file in kept.glob("predicted/*.json"):
        file.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {f"nnUNet_{it}": f"{folder}/{it}" for it in ("raw", "preprocessed", "results")}
        for number, (name, model) in enumerate(MODELS.items(), 1):
            make(Path(folder), number, name, **model)
