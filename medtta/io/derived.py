"""What every DICOM object that medtta makes has in common: its source's identity, and a statement of its standing."""

import copy
import io
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import tag_for_keyword
from pydicom.sr.coding import Code

from medtta.io.dicom_header import instance_uid, sop_class, text

Standing = Literal["accepted", "abstained", "checked", "corrected"]

WARNING = "ABSTAINED, do not use: "
SIDES_IN_DOUBT = "; sides unsure"
_STANDINGS = {  # The series' number and description
    "accepted": (900, "medtta {}"),
    "abstained": (999, f"{WARNING}medtta {{}}"),
    "checked": (901, "medtta {}, checked by a person"),
    "corrected": (902, "medtta {}, corrected by a person"),
}
_PATIENT_GROUPS = (0x0010, 0x0012)
_OF_THE_STUDY = """
    StudyDate StudyTime StudyID StudyDescription AccessionNumber IssuerOfAccessionNumberSequence ReferringPhysicianName
    ReferringPhysicianIdentificationSequence ConsultingPhysicianName ConsultingPhysicianIdentificationSequence
    PhysiciansOfRecord PhysiciansOfRecordIdentificationSequence NameOfPhysiciansReadingStudy RequestingService
    PhysiciansReadingStudyIdentificationSequence RequestingServiceCodeSequence ReferencedStudySequence
    ProcedureCodeSequence ReasonForPerformedProcedureCodeSequence ReferencedPatientSequence AdmissionID
    IssuerOfAdmissionIDSequence ServiceEpisodeID IssuerOfServiceEpisodeIDSequence ServiceEpisodeDescription
    AdmittingDiagnosesDescription AdmittingDiagnosesCodeSequence PatientState TimezoneOffsetFromUTC
"""
_REQUIRED = """
    PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber ReferringPhysicianName
"""
_FILED_BY = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "AccessionNumber")


class Edition(NamedTuple):
    standing: Standing
    number: int = 1
    """Of a correction, among its radiograph's."""
    time: str = ""
    """When a correction was made."""
    earlier: Edition | None = None
    """What a correction takes the place of."""


def minimal_source(header: Dataset, seed: str) -> Dataset:
    """A source that highdicom takes, whatever the real one's class and values. `seed` makes up a missing UID."""
    source = Dataset()
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    source.SOPClassUID = uid.SecondaryCaptureImageStorage
    source.SOPInstanceUID = instance_uid(header) or uid.generate_uid(entropy_srcs=[seed])
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID"):
        setattr(
            source, keyword, text(header, keyword) or uid.generate_uid(entropy_srcs=[source.SOPInstanceUID, keyword])
        )
    for keyword in _REQUIRED.split():
        setattr(source, keyword, "")
    source.Rows, source.Columns, source.PatientOrientation = 8, 8, ["L", "F"]
    return source


def copy_patient_and_study(header: Dataset, made: Dataset) -> None:
    """Values stay as they are, valid or not, since a PACS compares them with its own."""
    is_plain = all(str(it.value).isascii() for it in made.iterall() if it.VR in ("LO", "SH", "ST", "UT"))
    for element in made.iterall():
        if element.keyword == "ReferencedSOPClassUID":
            element.value = sop_class(header) or element.value
    of_study = {tag_for_keyword(keyword) for keyword in _OF_THE_STUDY.split()}
    for tag in [it for it in header.keys() if (it.group in _PATIENT_GROUPS and it.element) or it in of_study]:  # noqa: SIM118
        with suppress(Exception):  # pydicom parses on access, and one malformed value should not cost the rest.
            made[tag] = copy.deepcopy(header[tag])
    made.pop("SpecificCharacterSet", None)
    if character_set := header.get("SpecificCharacterSet") if is_plain else "ISO_IR 192":
        made.SpecificCharacterSet = character_set
    if text(made, "PatientIdentityRemoved") == "YES" and not made.get("DeidentificationMethodCodeSequence"):
        made.DeidentificationMethod = (
            made.get("DeidentificationMethod") or "As the source image, which does not say how"
        )


def filed_under(dataset: Dataset) -> list[str]:
    """Whose it is, as a PACS files it."""
    return [text(dataset, keyword) for keyword in (*_FILED_BY, "StudyInstanceUID")]


def uid_of(root: str, edition: Edition, part: str = "instance") -> uid.UID:
    """The same result always has the same UIDs, and any other has new ones."""
    return uid.generate_uid(entropy_srcs=[root, edition.standing, edition.time, part])


def state_edition(made: Dataset, edition: Edition, what: str, root: str, earlier_uid: str = "") -> None:
    """`root` stands for the source and the model's mask. `earlier_uid` is that of `edition.earlier`, if not by rule."""
    doubt = SIDES_IN_DOUBT * str(made.get("SeriesDescription", "")).endswith(SIDES_IN_DOUBT)
    number, description = _STANDINGS[edition.standing]
    made.SeriesNumber = number + min(edition.number - 1, 96)
    made.SeriesDescription = description.format(what) + f" ({edition.number})" * (edition.number > 1) + doubt
    made.SeriesInstanceUID = uid_of(root, edition, "series")
    made.SOPInstanceUID = made.file_meta.MediaStorageSOPInstanceUID = uid_of(root, edition)
    with suppress(ValueError):  # Only a correction has a time, and a spreadsheet may have spoilt an old one's.
        time = datetime.fromisoformat(edition.time)
        for name in ("Series", "Content", "InstanceCreation"):
            setattr(made, f"{name}Date", f"{time:%Y%m%d}")
            setattr(made, f"{name}Time", f"{time:%H%M%S.%f}")
    if edition.earlier:
        purpose = Code("128228", "DCM", "Source segmentation")
        made.ReferencedImageSequence = [
            reference(made.SOPClassUID, earlier_uid or uid_of(root, edition.earlier), purpose)
        ]


def reference(kind: str, instance: str, purpose: Code) -> Dataset:
    item, code = Dataset(), Dataset()
    code.CodeValue, code.CodingSchemeDesignator, code.CodeMeaning = purpose[:3]
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID, item.PurposeOfReferenceCodeSequence = (
        kind,
        instance,
        [code],
    )
    return item


def reissued(made: Dataset, count: int) -> Dataset:
    """An archive hides or refuses an instance that a rejection note has named, so it needs new UIDs."""
    for keyword in ("SeriesInstanceUID", "SOPInstanceUID"):
        setattr(made, keyword, uid.generate_uid(entropy_srcs=[made.get(keyword), str(count)]))
    made.file_meta.MediaStorageSOPInstanceUID = made.SOPInstanceUID
    return made


def as_bytes(made: Dataset) -> bytes:
    content = io.BytesIO()
    made.save_as(content, enforce_file_format=True)
    return content.getvalue()
