"""Random histories of a run folder, against a plain model of what should be approved."""

import random
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, by_file, mask_of, retag, rows, write_chest, write_png
from PIL import Image

import medtta
from medtta.store.database import Database

PICTURES = 7


class Killed(BaseException):
    pass


@contextmanager
def killed_after(steps):
    """Before that many renames, deletions and writes to the index have been done."""
    left = iter(range(steps))

    def counted(step):
        def unless_killed(*given, **named):
            if next(left, None) is None:
                raise Killed
            return step(*given, **named)

        return unless_killed

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for owner, name in ((Path, "replace"), (Path, "unlink"), (Database, "for_each")):
            patch.setattr(owner, name, counted(getattr(owner, name)))
        yield


@pytest.fixture(scope="module")
def first(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for picture in range(PICTURES):
        write_chest(folder / f"in/{picture}", picture)
    return medtta.adapt(folder / "in", folder / "run", model=source, preprocessing=SMALL, method="none")


class History:
    def __init__(self, folder, source, first, seed):
        self.input, self.run, self.source, self.rng = folder / "in", folder / "run", source, random.Random(seed)
        self.own = [mask_of(first, str(it)) for it in range(PICTURES)]
        self.confidences = [by_file(first)[str(it)].confidence for it in range(PICTURES)]
        self.files, self.threshold = {f"{it}.dcm": it for it in range(5)}, 0.6
        self.decided = {it: [] for it in range(PICTURES)}  # Each picture's stack of: approved, and with what mask
        self.count = 0
        for name, picture in self.files.items():
            write_chest(self.input / name, picture)
        self.adapt()

    def standing(self, picture):
        return [(self.confidences[picture] >= self.threshold, self.own[picture]), *self.decided[picture]][-1]

    def check(self):
        found = {str(it.relative_to(self.run / "masks")): it for it in self.run.glob("masks/**/*") if it.is_file()}
        wanted = {f"{name}.png": self.standing(it)[1] for name, it in self.files.items() if self.standing(it)[0]}
        assert found.keys() == wanted.keys()
        assert all(np.array_equal(np.asarray(Image.open(found[name])) > 0, wanted[name]) for name in found)
        named = {it["mask"] for it in rows(self.run / "results.csv")}
        assert {f"masks/{name}" for name in found} == {it for it in named if it.startswith("masks/")}
        assert not (self.run / "set_aside").exists()

    def adapt(self):
        def run(threshold):
            medtta.adapt(
                self.input, self.run, model=self.source, preprocessing=SMALL, method="none", min_confidence=threshold
            )

        if self.rng.random() < 0.5:
            with killed_after(self.rng.randrange(60)):
                run(self.rng.choice([0.6, 1]))
        run(self.threshold)

    def change_input(self, name):
        free, path = [it for it in range(PICTURES) if it not in self.files.values()], self.input / name
        new_name = f"{self.rng.choice(['', 'ward/'])}{self.count}x.dcm"
        match self.rng.choice(["rename", "retag", "replace", "remove" if len(self.files) > 4 else "add"]):
            case "rename":
                (self.input / "ward").mkdir(exist_ok=True)
                path.rename(self.input / new_name)
                self.files[new_name] = self.files.pop(name)
            case "retag":
                retag(path)
            case "remove":
                path.unlink()
                del self.files[name]
            case other:
                name = new_name if other == "add" else name
                self.files[name] = self.rng.choice(free)
                write_chest(self.input / name, self.files[name])
        self.adapt()

    def change_threshold(self, _):
        self.threshold = max(self.rng.choice(self.confidences), 0.6)
        self.adapt()

    def altered(self, picture):
        mask = self.standing(picture)[1].copy()
        mask[50 + self.count % 60, 20:108] ^= True
        return mask

    def decide(self, name):
        picture, label = self.files[name], self.run.parent / "label.png"
        verb = self.rng.choice(["accept", "reject", "correct", *["undo"] * bool(self.decided[picture])])
        write_png(label, mask := self.altered(picture) if verb == "correct" else self.standing(picture)[1])
        medtta.decide(self.run, name, "comment", comment="before")
        before = len(rows(self.run / "reviews.csv"))
        with killed_after(self.rng.randrange(40)):
            medtta.decide(self.run, name, verb.replace("correct", "accept"), mask=label if verb == "correct" else None)
        medtta.decide(self.run, name, "comment", comment="after")
        if len(rows(self.run / "reviews.csv")) > before + 1:  # It was recorded before the kill.
            self.decided[picture] = (
                self.decided[picture][:-1] if verb == "undo" else [*self.decided[picture], (verb != "reject", mask)]
            )

    def by_hand(self, name):
        picture, path = self.files[name], self.run / f"masks/{name}.png"
        if path.exists() and self.rng.random() < 0.5:
            path.unlink()
            self.decided[picture].append((False, self.standing(picture)[1]))
        else:
            write_png(path, mask := self.altered(picture))
            self.decided[picture].append((True, mask))
        self.adapt() if self.rng.random() < 0.5 else medtta.decide(self.run, name, "comment", comment="seen")

    def step(self):
        self.count += 1
        steps = [self.change_input, self.change_input, self.change_threshold, self.decide, self.decide, self.by_hand]
        self.rng.choice(steps)(self.rng.choice(sorted(self.files)))
        self.check()


@pytest.mark.parametrize("seed", [0, *(pytest.param(it, marks=pytest.mark.stress) for it in range(1, 40))])
def test_masks_always_holds_what_is_approved(source, first, tmp_path, seed):
    history = History(tmp_path, source, first, seed)
    for _ in range(30):
        history.step()
