"""How a SEG describes a class, in SNOMED CT where its name says what it is."""

import highdicom as hd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from medtta import __version__
from medtta.io.names import SIDE_WORD, words
from medtta.io.text import printable

LONGEST_LABEL = 40
"""A label holds 64 characters, with the warning of an abstained mask."""
_LUNGS = {"right": Code("3341006", "SCT", "Right lung"), "left": Code("44029006", "SCT", "Left lung")}
_ORGANS = ("heart", "clavicle", "trachea", "rib", "spine", "mediastinum", "aorta", "diaphragm", "scapula")


def describe_segment(number: int, name: str, is_lung: bool) -> hd.seg.SegmentDescription:
    """A class that we don't know is coded as tissue. Its label still has its name."""
    sides = [word for word in words(name) if SIDE_WORD.fullmatch(word)]
    side, rest = sides[0] if len(sides) == 1 else "", " ".join(word for word in words(name) if word not in sides)
    organ = getattr(codes.SCT, it.capitalize()) if (it := rest.removesuffix("s")) in _ORGANS else None
    kind = (_LUNGS.get(side, codes.SCT.Lung) if is_lung else organ) or codes.SCT.Tissue
    label = printable(name).replace("\\", "/").encode()[:LONGEST_LABEL].decode(errors="ignore")
    segment = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=label[:1].upper() + label[1:],
        segmented_property_category=codes.SCT.AnatomicalStructure if is_lung or organ else codes.SCT.Tissue,
        segmented_property_type=kind,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "medtta", codes.DCM.ArtificialIntelligence, __version__
        ),
    )
    if side and organ:
        laterality = hd.sr.CodedConcept.from_code(getattr(codes.SCT, side.capitalize()))
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [laterality]
    return segment
