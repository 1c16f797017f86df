"""What a prediction's channels mean, as it passes from the inferer to later steps."""

from torch import Tensor

from medtta.models.outputs import OutputClasses
from medtta.transforms.metadata import each_image


def classes_of(prediction: Tensor, chosen: OutputClasses) -> OutputClasses:
    """The caller's choice where there is one, or else what `AdaptiveInferer` noted on the prediction."""
    noted = each_image(prediction, "output_classes", "", batched=False)[0]
    return OutputClasses.from_text(noted) if noted and chosen == OutputClasses() else chosen
