import os
import shutil

import numpy as np
import pytest
from helpers import write_chest, write_png
from pydicom import uid

import medtta


def scanners(folder, **options):
    return {scanner.name: scanner.radiographs for scanner in medtta.scan(folder, **options).scanners}


def test_case_and_padding_make_no_new_scanner_but_a_serial_number_does(tmp_path):
    for index, (maker, serial) in enumerate([("Acme", "1"), (" ACME ", "1"), ("acme", "1 "), ("Acme", "2")]):
        write_chest(tmp_path / f"{index}/IM1", index, Manufacturer=maker, DeviceSerialNumber=serial, PlateID=str(index))
    assert scanners(tmp_path) == {"ACME 1": 3, "Acme 2": 1}
    assert medtta.scan(tmp_path).scanners[1].identified_by == {"Manufacturer": "Acme", "DeviceSerialNumber": "2"}


@pytest.mark.parametrize("patient", [None, "ANON"])
def test_a_serial_number_for_each_patient_is_not_a_scanner(tmp_path, patient):
    for index in range(12):
        tags = {"PatientID": patient or f"patient{index // 2}", "StudyInstanceUID": f"1.2.{index // 2}"}
        write_chest(
            tmp_path / f"{index}", index, DeviceSerialNumber=f"x{index // 2}", StationName=f"R{index // 6}", **tags
        )
    assert scanners(tmp_path) == {"Synthetic R0": 6, "Synthetic R1": 6}
    assert "DeviceSerialNumber differs" in medtta.scan(tmp_path).notes[0]
    assert len(scanners(tmp_path, scanner_tags="deviceserialnumber")) == 6


def test_a_pictures_folder_is_its_scanner(tmp_path):
    for name in ("north/a.png", "north/b.png", "south/a.png"):
        write_png(tmp_path / name, np.eye(64))
    assert scanners(tmp_path) == {"north": 2, "south": 1}


def test_a_scanner_keeps_its_name_whatever_else_is_in_the_folder(tmp_path):
    for index in range(2):
        write_chest(tmp_path / f"main{index}", index, DeviceSerialNumber="main")
    for unit in range(9):
        write_chest(tmp_path / f"unit{unit}", 10 + unit, DeviceSerialNumber=f"u{unit}")
        assert set(scanners(tmp_path)) == {"Synthetic main", *(f"Synthetic u{it}" for it in range(unit + 1))}


def test_a_scanner_that_a_state_knows_is_never_taken_for_a_dummy(tmp_path):
    options = {"method": "none", "state": tmp_path / "state"}
    for unit in range(6):
        write_chest(tmp_path / f"in/{unit}", unit, DeviceSerialNumber=f"u{unit}")
    medtta.adapt(tmp_path / "in/0", tmp_path / "first", **options)
    assert medtta.adapt(tmp_path / "in", tmp_path / "second", **options).results[0].scanner == "Synthetic u0"


@pytest.mark.parametrize("patient", [{"PatientName": "ANON"}, {"PatientName": "Canon"}, {"PatientID": "1234"}])
def test_a_chance_likeness_to_the_patient_renames_nothing(tmp_path, patient):
    write_chest(tmp_path / "a", Manufacturer="Canon", DeviceSerialNumber="S123456", **patient)
    assert scanners(tmp_path) == {"Canon S123456": 1}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["hospA/images/a.png", "hospB/images/a.png"], ["hospA/images", "hospB/images"]),
        (["CheXpert/train/patient00001/study1/a.png", "CheXpert/train/patient00002/study3/a.png"], ["CheXpert/train"]),
        (["mimic/files/p10/p10000032/s50414267/a.png", "mimic/files/p11/p11000011/s51029426/a.png"], ["mimic/files"]),
    ],
)
def test_a_folders_scanner_is_the_same_from_wherever_it_is_read(tmp_path, files, expected):
    for name in files:
        write_png(tmp_path / name, np.eye(64))
    assert list(scanners(tmp_path)) == expected
    assert sorted({name for file in files for name in scanners((tmp_path / file).parent)}) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_table_in_another_encoding_gets_told_how_to_save_it(export, encoding):
    (export / "table.csv").write_text("file\tscanner\nA0.dcm\tRöntgen", encoding=encoding)
    with pytest.raises(medtta.MedttaError, match="CSV UTF-8"):
        medtta.scan(export / "dicom", scanner_table=export / "table.csv")


@pytest.mark.parametrize("tag", ["PatientID", "OperatorsName", "Nonsense"])
def test_refuses_tags_of_people_and_unknown_ones(export, tag):
    with pytest.raises(medtta.MedttaError, match=tag):
        medtta.scan(export / "dicom", scanner_tags=[tag])


@pytest.mark.parametrize(
    "table",
    [
        "file,scanner\nA0.dcm,Ward\nB0.dcm,Ward\n",
        "\ufeffFile;Scanner\r\nA0.dcm;Ward\r\n;\r\nB0.dcm;ward\r\n",
        'Scanners of 2026,,\n\nNote, SCANNER ,File name\n"a, b",Ward,a0\n,Ward,.\\B0.DCM\n',
        "file,scanner\nA0.dcm\u00a0,Ward\u00a0\nB0.dcm,Ward\0\n",
        "sep=\t\nfile\tscanner\nA0.dcm\tWard \nB0.dcm\tWard\nA0.dcm\tWard",
    ],
)
def test_a_table_as_spreadsheets_save_it(export, table):
    (export / "table.csv").write_bytes(table.encode())
    assert scanners(export / "dicom", scanner_table=export / "table.csv") == {
        "Ward": 2,
        "Synthetic A": 2,
        "Synthetic B": 2,
    }


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,scanner\nA1,x\nA1,y", "line 3.*already"),
        ("file,scanner\nA0,x", "any of 2"),
        ("file,scanner\nA1,", "no scanner"),
        ("file,scanner\nother,x", "names no file"),
        ("A1,x", "heading"),
    ],
)
def test_an_unclear_table_is_refused(export, table, message):
    write_chest(export / "dicom/more/A0.dcm")
    (export / "table.csv").write_text(table)
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.scan(export / "dicom", scanner_table=export / "table.csv")


def test_says_what_would_be_left_out_and_why(tmp_path):
    write_chest(tmp_path / "scout", Modality="CT")
    write_chest(tmp_path / "raw", PresentationIntentType="FOR PROCESSING")
    write_chest(tmp_path / "raw_class", SOPClassUID=uid.DigitalXRayImageStorageForProcessing)
    write_chest(tmp_path / "cine", NumberOfFrames=30)
    write_chest(tmp_path / "huge", Rows=60000, Columns=60000)
    write_chest(tmp_path / "kept", BodyPartExamined="BRUSTKORB", StudyDescription="CHEST (PA and LAT)")
    for name in ("Thumbs.db", "._kept.dcm", "index.xml", "broken.dcm"):
        (tmp_path / name).write_bytes(b"<nothing of use/>")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    (tmp_path / "dangling").symlink_to(tmp_path / "gone")

    scan = medtta.scan(tmp_path)
    assert [(scanner.radiographs, scanner.other_views) for scanner in scan.scanners] == [(1, 0)]
    found = {result.file: f"{result.status}: {result.reason}" for result in scan.left_out}
    expected = {
        "scout": "skipped: modality CT",
        "raw": "skipped: FOR PROCESSING",
        "raw_class": "skipped: FOR PROCESSING",
        "cine": "failed: 30 frames",
        "huge": "failed: 60000 x 60000",
        "broken.dcm": "failed: named like an image",
        "dangling": "failed: can't be read",
    } | dict.fromkeys(("Thumbs.db", "._kept.dcm", "index.xml", "pipe", "loop", "self"), "skipped")
    assert {name: text[: len(expected[name])] for name, text in found.items()} == expected


def test_an_unreadable_folder_costs_one_row(export, monkeypatch):
    shutil.copytree(export / "labels", export / "dicom/locked")
    scandir = os.scandir

    def refusing(path):  # Permissions don't bind root, as whom tests may run.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    scan = medtta.scan(export / "dicom")
    assert [(it.file, it.status) for it in scan.left_out] == [("locked", "failed")]
    assert sum(scanner.radiographs for scanner in scan.scanners) == 6
