"""Why a radiograph was not accepted. Logic reads a reason's code; the English is only for people."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

ENGLISH = {
    # The file was skipped, or failed
    "not_a_radiograph": "{why}",
    "unreadable": "{why}",
    "other_view": "{view} by its header, and no frontal chest by its pixels",
    "repeat": "a repeat of {file}",
    "moved": "it came again under another patient or study, as {file}",
    "preprocessing_failed": "the model's preprocessing failed: {why}",
    "model_failed": "the model failed: {why}",
    "out_of_memory": "the model ran out of memory",
    "not_a_number": "the model's output is not a number",
    "unfit_for_format": "its mask can't be put in the chosen format ({why})",
    "unwritable": "its mask can't be written: {why}",
    # The picture is no upright frontal chest
    "blank": "the picture is blank",
    "turned": "the chest looks {how}",
    "not_a_frontal_chest": "the picture does not look like a frontal chest",
    # A mask is ruled out
    "cut_off": "the picture's edge cuts off {parts}",
    "whited_out": "the {side} lung is whited out",
    "short_lung": "the {side} lung is far shorter than the other",
    "no_lungs": "no lungs found",
    "one_lung": "only one lung found",
    "merged_lungs": "no mediastinum shows between the lungs",
    "implausible_size": "the lungs are implausibly {size}",
    "no_pair_of_lungs": "the built-in model finds no pair of lungs",
    "class_missing": "no {name} found",
    # A mask is in doubt
    "missed_lung": "the built-in model finds lung that the mask misses, at the {place}",
    "extra_lung": "the built-in model finds no lung in part of the mask, {where}",
    "uncertain_outline": "the outline is uncertain along the {place}",
    "rough_outline": "the outline differs from the built-in model's in many small places",
    "faint_lungs": "the lungs' outline is hard to see",
    "wrong_side": "the mask of the {name} strays to the other side, or leaves part of its own",
    "heart_differs": "the heart differs from the built-in model's",
    "faint_heart": "the heart's outline is hard to see",
    "unsure": "the model is unsure of the {name}",
    "unsteady": "the mask of the {name} changes when the picture is cropped and brightened differently",
    "unsteady_absence": "the model finds {name} when the picture is cropped and brightened differently",
    "low_expected_dice": "expected Dice {figure:.3f} is under {threshold:g}",
    "low_confidence": "confidence {figure:.3f} in the {name} is under {threshold:g}",
    "other": "{why}",
}
NO_FRONTAL_CHEST = ("blank", "turned", "not_a_frontal_chest")
UNDER_THRESHOLD = ("low_expected_dice", "low_confidence")


class Reason(NamedTuple):
    code: str
    parameters: Mapping[str, Any] = {}

    def __str__(self) -> str:
        return ENGLISH[self.code].format_map(self.parameters)


def because(code: str, **parameters: Any) -> Reason:
    return Reason(code, parameters)


def in_english(reasons: Iterable[Reason]) -> str:
    return "; ".join(dict.fromkeys(map(str, reasons)))


def main_code(reasons: Iterable[Reason]) -> str:
    """Of the first, which weighs most."""
    return next((reason.code for reason in reasons), "")
