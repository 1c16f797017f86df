"""Each format lines up with its radiograph, when read by another library than wrote it."""

import subprocess

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from helpers import by_file, dice, mask_of, program, write_chest, write_png

import medtta
from medtta.imaging.phantoms import chest

AFFINE = np.array([[0, 2.0, 0, 5], [-3, 0, 0, 7], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    lungs = write_chest(folder / "in/good.dcm", ImagerPixelSpacing=[2, 3], PatientSex="U")
    write_chest(
        folder / "in/mirrored.dcm",
        0,
        np.fliplr,
        PatientOrientation=["R", "F"],
        SpecificCharacterSet="ISO_IR 100",
        PatientName="Å^É",
    )
    write_chest(folder / "in/blank.dcm", 0, np.zeros_like)
    bare = pydicom.dcmread(folder / "in/good.dcm")
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "SeriesInstanceUID", "ImagerPixelSpacing"):
        delattr(bare, keyword)
    bare.save_as(folder / "in/bare.dcm")
    picture = chest(0, lungs.shape)[0]
    write_png(folder / "in/picture.png", picture)
    nibabel.save(nibabel.Nifti1Image(picture.T[..., None], AFFINE), folder / "in/volume.nii")
    return medtta.adapt(folder / "in", folder / "run", format="seg,nifti,png"), folder / "in", lungs


def test_png_and_nifti_lie_on_the_radiograph_as_itk_reads_it(made):
    run, folder, lungs = made
    radiograph = SimpleITK.ReadImage(folder / "good.dcm")[:, :, 0]
    png, nifti = (SimpleITK.ReadImage(run.path / f"masks/good.dcm{suffix}") for suffix in (".png", ".nii.gz"))
    assert png.GetSize() == nifti.GetSize() == radiograph.GetSize()
    assert (nifti.GetSpacing(), nifti.GetDirection(), nifti.GetOrigin()) == ((3, 2), radiograph.GetDirection(), (0, 0))
    assert np.array_equal(SimpleITK.GetArrayFromImage(png), 255 * SimpleITK.GetArrayFromImage(nifti))
    assert dice(SimpleITK.GetArrayFromImage(nifti) > 0, lungs) > 0.9


def test_the_mask_of_a_nifti_has_its_geometry(made):
    run, folder, lungs = made
    source, mask = SimpleITK.ReadImage(folder / "volume.nii"), SimpleITK.ReadImage(run.path / "masks/volume.nii.nii.gz")
    for part in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(mask, part)() == pytest.approx(getattr(source, part)())
    assert dice(SimpleITK.GetArrayFromImage(mask)[0] > 0, lungs) > 0.9


@pytest.mark.parametrize(("name", "right_is_first"), [("good.dcm", True), ("mirrored.dcm", False)])
def test_seg_has_a_coded_right_and_left_lung_on_its_source(made, name, right_is_first):
    run, folder, _ = made
    seg, source = pydicom.dcmread(run.path / f"masks/{name}.seg.dcm"), pydicom.dcmread(folder / name)
    right, left = seg.pixel_array > 0
    assert [it.SegmentedPropertyTypeCodeSequence[0].CodeValue for it in seg.SegmentSequence] == ["3341006", "44029006"]
    assert np.array_equal(right | left, mask_of(run, name)) and not (right & left).any()
    assert (np.nonzero(right)[1].max() < np.nonzero(left)[1].min()) == right_is_first
    assert seg.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert (seg.PatientName, seg.StudyInstanceUID) == (source.PatientName, source.StudyInstanceUID)


def test_an_abstained_seg_says_so_wherever_a_viewer_looks(made):
    seg = pydicom.dcmread(made[0].path / "abstained/blank.dcm.seg.dcm")
    for text in (seg.SeriesDescription, seg.ContentLabel, *(it.SegmentLabel for it in seg.SegmentSequence)):
        assert text.startswith("ABSTAINED")


def test_dciodvfy_finds_no_errors(made):
    segs = list(made[0].path.rglob("*.seg.dcm"))
    assert len(segs) == 4
    for path in segs:
        report = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
        errors = [it for it in report.splitlines() if "Error" in it and "Patient's Sex" not in it]  # The source's own
        assert "Segmentation" in report and not errors, report


def test_seg_alone_still_gives_a_picture_its_mask(made, tmp_path):
    run = medtta.adapt(made[1], tmp_path / "run", format="seg")
    assert (by_file(run)["good.dcm"].mask, by_file(run)["picture.png"].mask) == (
        "masks/good.dcm.seg.dcm",
        "masks/picture.png.png",
    )


def test_a_nifti_probability_map_agrees_with_its_mask(made, tmp_path):
    run = medtta.adapt(made[1] / "good.dcm", tmp_path / "run", format="nifti", probabilities=True)
    mask, chances = (
        SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(run.path / it))
        for it in (run.results[0].mask, run.results[0].probabilities)
    )
    assert np.array_equal(chances > 0.5, mask > 0) and 0 <= chances.min() < chances.max() <= 1


@pytest.mark.parametrize(
    "tags",
    [
        {"PixelSpacing": [1.8, 2.7], "ImagerPixelSpacing": [2, 3]},
        {"PixelSpacing": [1.8, 2.7], "ImagerPixelSpacing": None},
        {"PixelSpacing": [1.8, 2.7], "SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage},
        {"ImagePositionPatient": [1, 2, 3], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
    ],
)
def test_other_tools_open_the_outputs_and_lay_them_on_the_radiograph(tmp_path, tags):
    write_chest(tmp_path / "a.dcm", **tags)
    run = medtta.adapt(tmp_path / "a.dcm", tmp_path / "run", format="png,nifti,seg", method="none")
    mask, radiograph = mask_of(run, "a.dcm"), SimpleITK.ReadImage(tmp_path / "a.dcm")
    nifti = SimpleITK.ReadImage(run.path / "masks/a.dcm.nii.gz")
    nifti = nifti if nifti.GetDimension() == 3 else SimpleITK.JoinSeries([nifti])
    overlaid = SimpleITK.Resample(nifti, radiograph, interpolator=SimpleITK.sitkNearestNeighbor)
    assert np.array_equal(SimpleITK.GetArrayFromImage(overlaid)[0] > 0, mask)

    seg = run.path / "masks/a.dcm.seg.dcm"
    frames = highdicom.seg.segread(seg).get_pixels_by_source_instance([run.results[0].sop_uid])
    assert np.array_equal(frames[0].any(-1), mask)
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(seg)).any(0), mask)


def test_a_seg_carries_what_its_source_says(tmp_path):
    said = {
        "PatientOrientation": ["LP", "F"],
        "PatientName": "=山田^太郎=やまだ^たろう",
        "PatientIdentityRemoved": "YES",
        "DeidentificationMethod": "Basic profile",
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": 12.5,
        "LossyImageCompressionMethod": "ISO_15444_1",
    }
    write_chest(path := tmp_path / "a.dcm", SpecificCharacterSet="ISO_IR 192", **said)
    source = pydicom.dcmread(path)
    del source.SOPInstanceUID
    source.save_as(path)
    run = medtta.adapt(path, tmp_path / "run", format="seg", method="none")
    seg = pydicom.dcmread(run.path / run.results[0].mask)
    assert {keyword: seg.get(keyword) for keyword in said} == said
    in_meta = source.file_meta.MediaStorageSOPInstanceUID
    assert seg.SourceImageSequence[0].ReferencedSOPInstanceUID == run.results[0].sop_uid == in_meta
