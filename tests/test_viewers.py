"""What viewers and archives get: SEGs, their editions, and overlays."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK
from helpers import edit, mask_of, program, write_chest
from pydicom import Dataset, uid

import medtta
from medtta.io.thumbnail import COLOURS


def errors(path):
    report = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
    return [line for line in report.splitlines() if "Error" in line]


@pytest.mark.parametrize("tags", [{}, {"FrameOfReferenceUID": "1.2.3.4"}])
def test_slicers_reader_lays_the_seg_on_its_radiograph(tmp_path, tags):
    write_chest(tmp_path / "a.dcm", ImagerPixelSpacing=[2, 3], **tags)
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", format="png,seg", method="none")
    path, radiograph = run.path / "masks/a.dcm.seg.dcm", SimpleITK.ReadImage(tmp_path / "a.dcm")
    command = [Path(sys.executable).with_name("segimage2itkimage"), "--inputDICOM", path, "--outputDirectory", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    segments = [SimpleITK.ReadImage(it) for it in tmp_path.glob("*.nrrd")]
    assert len(segments) == 2 and {it.GetSpacing()[:2] for it in segments} == {radiograph.GetSpacing()[:2]}
    assert np.allclose(
        [[*it.GetOrigin(), *it.GetDirection()] for it in segments], [0, 0, 0, *radiograph.GetDirection()]
    )
    assert np.array_equal(np.any([SimpleITK.GetArrayFromImage(it).any(0) for it in segments], 0), mask_of(run, "a.dcm"))
    assert pydicom.dcmread(path).get("FrameOfReferenceUID") == tags.get("FrameOfReferenceUID") and not errors(path)


@pytest.mark.parametrize(
    ("character_set", "name"), [("ISO_IR 100", "Müller^Zoë"), (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎")]
)
def test_patient_and_study_are_carried_unchanged_in_their_character_set(tmp_path, character_set, name):
    other = Dataset()
    other.PatientID, other.TypeOfPatientID = "OLD7", "TEXT"
    said = {"SpecificCharacterSet": character_set, "PatientName": name, "PatientSex": "U", "PatientAge": "061Y"}
    said |= {"OtherPatientIDsSequence": [other], "StudyDescription": "Thorax", "AdmissionID": "V1", "StudyTime": "0930"}
    write_chest(tmp_path / "a.dcm", **said)
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", format="seg,overlay", method="none")
    medtta.decide(run.path, "a.dcm", "accept")
    made, source = [*run.path.rglob("*.dcm")], pydicom.dcmread(tmp_path / "a.dcm")
    assert len(made) == 4
    for path in made:
        dataset = pydicom.dcmread(path)
        assert dataset.get_item("PatientName").value == source.get_item("PatientName").value  # Byte for byte
        assert all(
            dataset[it].value == pydicom.dcmread(tmp_path / "a.dcm")[it].value for it in [*said, "StudyInstanceUID"]
        )


def test_every_class_of_source_gets_a_seg(tmp_path):
    kinds = (
        "1.3.46.670589.2.3.1.1",
        uid.XRayRadiofluoroscopicImageStorage,
        uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    )
    for number, kind in enumerate(kinds):
        write_chest(tmp_path / f"in/{number}", number, SOPClassUID=kind, NumberOfFrames=1)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", format="seg", method="none")
    segs = [pydicom.dcmread(run.path / it.mask) for it in run.results]
    referred = [{it.value for it in seg.iterall() if it.keyword == "ReferencedSOPClassUID"} for seg in segs]
    assert referred == [{kind} for kind in kinds]


def test_each_correction_is_told_from_the_one_before_and_names_it(tmp_path):
    write_chest(tmp_path / "a.dcm")
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", format="png,seg", method="none").path
    segs = [pydicom.dcmread(path := run / "masks/a.dcm.seg.dcm")]
    for row in (50, 70):
        edit(run / "masks/a.dcm.png", row)
        medtta.decide(run, "a.dcm", "accept")
        segs.append(pydicom.dcmread(path))
    for keyword in ("SeriesNumber", "ContentTime", "SeriesDescription", "SOPInstanceUID"):
        assert len({it[keyword].value for it in segs}) == 3
    assert [it.ReferencedImageSequence[0].ReferencedSOPInstanceUID for it in segs[1:]] == [
        it.SOPInstanceUID for it in segs[:2]
    ]
    assert not errors(path)


def test_the_overlay_outlines_each_class_and_follows_verdicts_and_corrections(tmp_path):
    write_chest(tmp_path / "a.dcm", 1)
    options = {"format": "overlay", "model": "anatomy", "method": "none"}
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", **options)
    first = pydicom.dcmread(path := run.path / "overlays/a.dcm.overlay.dcm")
    assert first.SOPClassUID == uid.SecondaryCaptureImageStorage and not errors(path)
    right, left, heart = (np.nonzero((first.pixel_array == it).all(-1)) for it in COLOURS[:3])
    assert right[1].mean() < heart[1].mean() < left[1].mean() and first.pixel_array[-90:].any()

    medtta.adapt(tmp_path / "a.dcm", run.path, min_confidence=1, **options)
    assert "ABSTAINED" in pydicom.dcmread(run.path / "abstained_overlays/a.dcm.overlay.dcm").SeriesDescription
    assert not path.exists()
    edit(run.path / "abstained/a.dcm.png")
    medtta.decide(run.path, "a.dcm", "accept")
    corrected = pydicom.dcmread(path)
    assert "corrected" in corrected.SeriesDescription and corrected.SOPInstanceUID != first.SOPInstanceUID
    assert (corrected.pixel_array == COLOURS[0]).all(-1)[475:481].sum() > 100 + (first.pixel_array == COLOURS[0]).all(
        -1
    )[475:481].sum()
