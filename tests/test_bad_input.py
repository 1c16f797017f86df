"""A bad file costs its own row, and no header text gets loose."""

import functools
import random
import resource
import struct
import subprocess
import sys
import zlib

import numpy as np
import pydicom
import pytest
from helpers import SMALL, by_file, network, rows, write_chest
from pydicom import uid
from writers import DICOMS, WRITERS, compressed, twelve

import medtta
from medtta.io import decoders
from medtta.synthetic.dicom import save


def mutations(tmp_path, count):
    rng, originals = random.Random(count), []
    for name, write in WRITERS.items():
        write(tmp_path / name)
        originals.append((name, (tmp_path / name).read_bytes()))
    (tmp_path / "in").mkdir()
    for index in range(count):
        name, content = rng.choice(originals)
        content = bytearray(content)
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(min(len(content), rng.choice([400, 1500, 10**9])))
            content[at : at + rng.choice([0, 1, 1, 4, 4, 10**9])] = rng.choice(
                [b"\xff" * 4, b"\0" * 4, rng.randbytes(1), rng.randbytes(4)]
            )
        (tmp_path / "in" / f"{index} {name}").write_bytes(content)

    options = {"model": network("UNet"), "preprocessing": SMALL, "method": "tent", "format": "png,seg"}
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", **options)
    assert len(run.results) == len(rows(run.path / "results.csv")) == count
    assert all(result.reason or result.status == "accepted" for result in run.results)
    assert not any("SYNTHETIC^" in result.reason for result in run.results)
    assert run.counts["failed"] and run.counts["abstained"]


def test_mutated_files(tmp_path):
    mutations(tmp_path, 150)


@pytest.mark.stress
def test_two_thousand_mutated_files(tmp_path):
    mutations(tmp_path, 2000)


def test_a_truncated_file_never_gets_a_mask(tmp_path):
    (tmp_path / "in").mkdir()
    for name, write in WRITERS.items():
        write(path := tmp_path / "in" / name)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    for name in ("jpeg", "jpeg 12", "jpeg 2000", "rle"):  # Cut inside a whole file
        dataset = DICOMS[name]()
        frame = pydicom.encaps.get_frame(dataset.PixelData, 0)
        dataset.PixelData = pydicom.encaps.encapsulate([frame[: len(frame) * 3 // 4]])
        save(dataset, tmp_path / "in" / f"inner {name}")
    for name in ("jpeg", "jpeg 12", "jpeg lossless signed", "jpeg-ls", "jpeg 2000"):  # And given an end marker
        dataset = DICOMS[name]()
        frame = pydicom.encaps.get_frame(dataset.PixelData, 0)
        dataset.PixelData = pydicom.encaps.encapsulate([frame[: len(frame) * 2 // 3] + b"\xff\xd9"])
        save(dataset, tmp_path / "in" / f"ended {name}")
    (tmp_path / "in/ended.jpg").write_bytes((tmp_path / "in/turned.jpg").read_bytes() + b"\xff\xd9")
    assert {
        result.file: result.status
        for result in medtta.adapt(tmp_path / "in", tmp_path / "run").results
        if result.status != "failed"
    } == {}


@pytest.mark.parametrize("fault", ["os.abort()", pytest.param("time.sleep(60)", marks=pytest.mark.stress)])
def test_a_decoder_that_crashes_or_hangs_costs_one_row(export, tmp_path, monkeypatch, fault):
    script = (
        "import os, time; from medtta.io import sources; read = sources.read_source\n"
        f"sources.read_source = lambda path: {fault} if path.name in ('A1.dcm', 'B1.png') else read(path)\n"
        "from medtta.io import decoders; decoders._serve()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    monkeypatch.setattr(decoders, "_start", lambda: subprocess.Popen([sys.executable, "-c", script], **pipes))
    monkeypatch.setattr(decoders, "_idle_children", functools.cache(decoders._idle_children.__wrapped__))
    monkeypatch.setattr(decoders, "MAX_DECODE_SECONDS", 6)
    run = medtta.adapt(export / "dicom", tmp_path / "run")
    assert run.counts["accepted"] == 5 and "decoder crashed" in by_file(run)["A1.dcm"].reason
    (problem,) = medtta.evaluate(run.path, labels=export / "labels").problems
    assert problem.file == "B1.dcm" and "decoder crashed" in problem.detail
    for read in (medtta.segment, medtta.LoadRadiograph()) if "abort" in fault else ():
        with pytest.raises(medtta.MedttaError, match="decoder crashed"):
            read(export / "dicom/A1.dcm")


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    def png_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    write_chest(tmp_path / "pixels", Rows=50000, Columns=50000)
    write_chest(tmp_path / "frames", NumberOfFrames=100000)
    write_chest(tmp_path / "bytes")
    with (tmp_path / "bytes").open("ab") as file:
        file.truncate(2**33)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 50000, 50000, 8, 0, 0, 0, 0))
    (tmp_path / "picture").write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b""))
    stream = b"\xff\x4f\xff\x51\0\x29\0\0" + struct.pack(">4I", 60000, 60000, 0, 0) + bytes(40) + b"\xff\xd9"
    save(compressed(twelve(), uid.JPEG2000, lambda _: stream), tmp_path / "stream")
    save(DICOMS["deflated"](), tmp_path / "deflated")
    meta = (tmp_path / "deflated").read_bytes()
    packer = zlib.compressobj(wbits=-15)
    megabyte = packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "deflated").write_bytes(meta[: 144 + int.from_bytes(meta[140:144], "little")] + megabyte * 3000)

    script = (
        "import sys, pathlib; from medtta.io.decoders import Decoders; import medtta\n"
        "from medtta.io.shrink import Shrink\n"
        "folder = pathlib.Path(sys.argv[1]); pool = Decoders(1); assert len(medtta.scan(folder).left_out) == 5\n"
        "print(*pool.read((path, Shrink(), None) for path in folder.iterdir()), sep='\\n'); pool.close()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2),
    )
    assert (done.stdout.count("limit"), done.stdout.count("not the header's size")) == (5, 1), done.stdout + done.stderr


@pytest.mark.parametrize("keyword", ["Modality", "Manufacturer", "SOPInstanceUID", "StationName"])
def test_a_value_that_runs_on_into_the_patients_name_is_cut(tmp_path, keyword):
    write_chest(path := tmp_path / "a", StationName="Room", PatientName="Zyxwvu^Qponm")
    content, start = bytearray(path.read_bytes()), pydicom.dcmread(path)[keyword].file_tell
    content[start - 2 : start] = (content.index(b"Qponm") + 5 - start).to_bytes(2, "little")
    path.write_bytes(content)
    assert "zyxwvu" not in repr(medtta.scan(path)).lower()


def test_no_patient_identity_and_no_live_text_gets_out(tmp_path, cli):
    private = {"PatientName": "Zyxwvu^Qponm", "PatientID": "ID77113355", "PatientBirthDate": "19470823"}
    with pydicom.config.disable_value_validation():
        write_chest(tmp_path / "in/=1+1.dcm", 0, Manufacturer="=cmd|[/red]\x1b[2J", StationName="ID77113355", **private)
        write_chest(
            tmp_path / "in/b\x1b[2J\n.dcm",
            1,
            np.zeros_like,
            Manufacturer="../../up",
            StudyInstanceUID="ID77113355x",
            **private,
        )
        write_chest(tmp_path / "in" / ("c" * 250), 2, PixelData=b"", **private)
        write_chest(tmp_path / "in" / ("d\udce9" + "d" * 250), 3, **private)
    shown = [
        cli("scan", tmp_path / "in"),
        cli("adapt", tmp_path / "in", "--out", tmp_path / "out/run", "--state", tmp_path / "out/state"),
        cli("flagged", tmp_path / "out/run"),
    ]
    terminal = "".join(done.stdout + done.stderr for done in shown)
    assert [done.returncode for done in shown] == [0, 1, 0]
    assert "\x1b" not in terminal and "=cmd|[/red]" in terminal

    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    everything = terminal.encode() + b"".join(bytes(path) + path.read_bytes() for path in written)
    assert not any(word in everything for word in (b"Zyxwvu", b"77113355", b"19470823"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    table = rows(tmp_path / "out/run/results.csv")
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in table for cell in row.values())
    assert (tmp_path / "in" / table[0]["file"]).exists()
    assert [(tmp_path / "out/run" / row["mask"]).is_file() for row in table] == [True, True, False, True]
    assert medtta.open_run(tmp_path / "out/run").results[0].scanner.startswith("=cmd")
