"""A model and the reference, ready on a device."""

import threading
from types import SimpleNamespace

from medtta.anatomy.reference import Reference
from medtta.devices import choose_device
from medtta.engine.case import Case
from medtta.engine.runner import Runner, Segmentation, precision_is_safe
from medtta.errors import NotRadiograph, Unreadable, one_line
from medtta.io.inventory import Entry
from medtta.io.radiograph import Radiograph
from medtta.models.loading import Model
from medtta.reasons import because, in_english, main_code
from medtta.settings import Settings
from medtta.store.results import ClassResult
from medtta.transforms.load import decoded_spacing


class Segmenter:
    """Shared by a process's threads. With `each_thread`, each has a runner of its own."""

    def __init__(
        self, model: Model, reference: Reference, settings: Settings, device: str | None, each_thread: bool = True
    ) -> None:
        self.model, self.settings, self.device = model, settings, choose_device(device)
        self._local = threading.local() if each_thread else SimpleNamespace()
        network, example = model.network.to(self.device), model.example.to(self.device)
        wanted = self.device.type == "cuda" if settings.mixed_precision is None else settings.mixed_precision
        self.mixed = wanted and precision_is_safe(network, model.classes, example)
        self.reference = reference.on(self.device, mixed=settings.may_mix)

    @property
    def runner(self) -> Runner:
        """Load a scanner's state into it first."""
        if not hasattr(self._local, "runner"):
            model = self.model
            self._local.runner = Runner(model.network, model.classes, self.settings, self.reference, mixed=self.mixed)
        return self._local.runner

    def case(self, entry: Entry, radiograph: Radiograph) -> Case:
        """Raises `NotRadiograph` or `Unreadable`, with the reason."""
        spacing, steps = decoded_spacing(entry, radiograph), self.model.preprocessing
        try:
            case = Case.of_radiograph(
                radiograph.pixels, steps, self.reference, spacing, not entry.other_view, entry.is_mirrored
            )
        except Exception as error:  # Whatever the model's own transforms raise.
            raise Unreadable(because("preprocessing_failed", why=one_line(error))) from error
        if entry.other_view and case.examination.view.refusal(header_disagrees=True):
            raise NotRadiograph(because("other_view", view=entry.other_view))
        return case


def class_results(made: Segmentation) -> dict[str, ClassResult]:
    return {
        name: ClassResult(
            made.after.trusts[name].confidence,
            in_english(reasons),
            round(made.before.assessed.classes[name].expected_dice, 6),
            round(made.after.assessed.classes[name].expected_dice, 6),
            main_code(reasons),
        )
        for name, reasons in made.after.verdict.by_class.items()
    }
