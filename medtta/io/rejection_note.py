"""A rejection note, which asks an archive to hide an object. It is IHE's Imaging Object Change Management (IOCM)."""

import highdicom as hd
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from medtta.io.derived import copy_patient_and_study, minimal_source


def rejection_note(rejected: Dataset, is_of_wrong_patient: bool) -> Dataset:
    title = codes.DCM.RejectedForPatientSafetyReasons if is_of_wrong_patient else codes.DCM.RejectedForQualityReasons
    source = minimal_source(rejected, "")
    note = hd.ko.KeyObjectSelectionDocument(
        evidence=[source],
        content=hd.ko.KeyObjectSelection(title, [source]),
        series_instance_uid=uid.generate_uid(entropy_srcs=[rejected.SOPInstanceUID, "rejection's series"]),
        series_number=2900,
        sop_instance_uid=uid.generate_uid(entropy_srcs=[rejected.SOPInstanceUID, "rejection"]),
        instance_number=1,
        manufacturer="medtta",
    )
    copy_patient_and_study(rejected, note)
    return note
