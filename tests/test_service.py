"""`medtta serve`, against DCMTK and Orthanc."""

import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pydicom
import pytest
from helpers import program, rows, write_chest, write_png
from pacs import (
    as_command,
    certificate_for_loopback,
    free_port,
    held,
    in_process,
    is_timestamped,
    orthanc,
    results,
    storescp,
    storescu,
    until,
)
from phantom_models import elsewhere
from pydicom import uid
from pynetdicom import AE
from writers import DICOMS

import medtta
from medtta.imaging.phantoms import chest
from medtta.synthetic.dicom import save, synthetic_dicom


def test_orthanc_forwards_a_study_and_ends_up_holding_its_seg(tmp_path):
    write_chest(tmp_path / "a.dcm", 1, PatientName="Zyxwv^Qponm", PatientID="ID7731", AccessionNumber="AC7731")
    ours, theirs = free_port(), free_port()
    options = "--send-to", f"ORTHANC@127.0.0.1:{theirs}", "--allow", "ORTHANC"
    with orthanc(tmp_path, theirs, ours) as call, as_command(tmp_path, ours, *options) as service:
        study = call("/instances", (tmp_path / "a.dcm").read_bytes())["ParentStudy"]
        call("/modalities/medtta/echo", b"{}")
        call("/modalities/medtta/store", study.encode())
        until(lambda: [it["MainDicomTags"]["Modality"] for it in call(f"/studies/{study}/series")].count("SEG"))
        assert storescu(ours, tmp_path / "a.dcm").returncode != 0  # Its AE title isn't allowed.
        os.killpg(service.pid, signal.SIGTERM)
        assert service.wait(30) == 0
    log = (tmp_path / "serve.log").read_text()
    assert is_timestamped(log) and "Sent a result" in log and "Zyxwv" not in log and "7731" not in log
    assert len(rows(tmp_path / "run/sent.csv")) == 1 and medtta.list_state(tmp_path / "state")[0].history.count == 1


def test_only_what_is_approved_is_sent_once_and_after_an_outage_and_a_restart(bundle, tmp_path):
    lungs = write_chest(tmp_path / "good.dcm", 2, elsewhere)
    write_chest(tmp_path / "cut.dcm", 3, lambda it: elsewhere(it[:85]))
    report = synthetic_dicom(lungs * 0.0, "report", Modality="SR", SOPClassUID=uid.XRayRadiationDoseSRStorage)
    save(report, tmp_path / "report.dcm")
    pacs, run = free_port(), tmp_path / "run"
    options = {"send_to": f"PACS@127.0.0.1:{pacs}", "model": bundle, "min_confidence": 0.8}
    with in_process(tmp_path, **options) as port:
        assert subprocess.run([program("echoscu"), "127.0.0.1", str(port)]).returncode == 0
        assert (
            storescu(port, *(tmp_path / it for it in ("report.dcm", "good.dcm", "good.dcm", "cut.dcm"))).returncode == 0
        )
        assert storescu(port, tmp_path / "good.dcm", options=["--propose-implicit"]).returncode == 0
        found = {it.reason[:8] or it.status: it for it in results(tmp_path, 4)}
        assert found.keys() == {"accepted", "the pict", "modality", "a repeat"}
        good, cut = found["accepted"], found["the pict"]
        write_png(tmp_path / "labels" / f"{good.sop_uid}.png", lungs)

    with storescp(tmp_path / "pacs", pacs), in_process(tmp_path, **options, keep_days=0):
        until(lambda: (run / "sent.csv").exists())
        assert [it.file for it in medtta.flagged(run)] == [cut.file]
        assert medtta.evaluate(run, labels=tmp_path / "labels").overall.dice > 0.85
        assert not any(run.glob("received/**/*.dcm"))
        medtta.decide(run, good.sop_uid, "accept")
        medtta.decide(run, cut.file, "accept")
        until(lambda: len(rows(run / "sent.csv")) == 2)
        medtta.decide(run, good.file, "accept", mask=tmp_path / "labels" / f"{good.sop_uid}.png")
        until(lambda: len(rows(run / "sent.csv")) == 3)
    segs = held(tmp_path / "pacs")
    assert [it.ContentLabel for it in segs] == ["LUNGS", "CHECKED", "CORRECTED"] and len(
        {it.SOPInstanceUID for it in segs}
    ) == 3
    assert "Fine-tuned the model on 2" in medtta.list_state(tmp_path / "state")[0].account
    assert len(rows(run / "results.csv")) == 4 and not (run / "set_aside").exists()
    with pytest.raises(medtta.MedttaError, match="medtta serve"):
        medtta.adapt(tmp_path / "good.dcm", run, model=bundle, state=tmp_path / "state", format="png,seg")


def test_it_takes_every_syntax_that_is_read_and_refuses_a_full_disk_and_too_much(tmp_path, monkeypatch):
    datasets = {it.file_meta.TransferSyntaxUID: it for it in (make() for make in reversed(DICOMS.values()))}
    sender = AE()
    for number, (syntax, dataset) in enumerate(datasets.items()):
        dataset.SOPInstanceUID = f"1.2.{number}"
        sender.add_requested_context(dataset.SOPClassUID, syntax)
    with in_process(tmp_path, method="none") as port:
        association = sender.associate("127.0.0.1", port)
        assert len(datasets) > 8 and {association.send_c_store(it).Status for it in datasets.values()} == {0}
        assert {it.status for it in results(tmp_path, len(datasets))} == {"accepted"}
        dataset.SOPInstanceUID = "1.3"
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
        assert association.send_c_store(dataset).Status == 0xA700
        monkeypatch.undo()
        monkeypatch.setattr("medtta.service.receiver.LARGEST_OBJECT", 1000)
        assert "Status" not in association.send_c_store(dataset)
    assert len(rows(tmp_path / "run/results.csv")) == len(datasets)


def test_a_watched_file_is_taken_once_it_is_complete_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr("medtta.service.watcher.QUIET_SECONDS", 0.1)
    write_png(tmp_path / "in/ward/early.png", chest(1, (96, 96))[0])
    write_chest(tmp_path / "whole.dcm", 2)
    content = (tmp_path / "whole.dcm").read_bytes()
    with in_process(tmp_path, watch=tmp_path / "in"):
        results(tmp_path, 1)
        with (tmp_path / "in/slow.dcm").open("wb", buffering=0) as file:
            file.write(content[:20_000])
            time.sleep(2)
            file.write(content[20_000:])
        results(tmp_path, 2)
    write_chest(tmp_path / "in/slow.dcm", 3)
    with in_process(tmp_path, watch=tmp_path / "in"):
        found = results(tmp_path, 3)
    assert [(it.file[-8:], it.status) for it in found] == [("arly.png", "accepted"), *[("slow.dcm", "accepted")] * 2]
    assert found[0].scanner == "ward" and len([*(tmp_path / "in").rglob("*.*")]) == 2


def test_tls_lets_in_only_peers_that_the_authority_signed_and_results_go_out_over_it(tmp_path, caplog):
    key, certificate = certificate_for_loopback(tmp_path)
    write_chest(tmp_path / "a.dcm", 1)
    signed, pacs = ["+tls", key, certificate, "+cf", certificate], free_port()
    options = {
        "tls_cert": certificate,
        "tls_key": key,
        "tls_ca": certificate,
        "send_tls": True,
        "send_to": f"P@127.0.0.1:{pacs}",
    }
    with storescp(tmp_path / "pacs", pacs, *signed), in_process(tmp_path, **options) as port:
        with socket.create_connection(("127.0.0.1", port)):  # It stays silent.
            tried = [
                storescu(port, tmp_path / "a.dcm", options=it) for it in ([], ["+tla", "+cf", certificate], signed)
            ]
        assert [it.returncode == 0 for it in tried] == [
            False,
            False,
            True,
        ] and "did not return a certificate" in caplog.text
        until(lambda: (tmp_path / "run/sent.csv").exists())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs --allow"),
        ({"host": ""}, "needs --allow"),
        ({"send_to": "127.0.0.1:104"}, "AE@HOST:PORT"),
        ({"ae_title": "A" * 17}, "no AE title"),
        ({"watch": "."}, "none inside another"),
        ({"keep_days": -1}, "0 or more"),
        ({"tls_cert": "absent.pem"}, "TLS certificate"),
    ],
)
def test_a_service_that_cant_start_says_why_and_writes_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.serve("run", state="state", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.stress
def test_twenty_kills_and_an_outage_lose_no_acknowledged_radiograph_and_no_result(bundle, tmp_path):
    rng, port, pacs, acknowledged = random.Random(0), free_port(), free_port(), set()
    options = "--send-to", f"PACS@127.0.0.1:{pacs}", "--model", bundle, "--min-confidence", 0.8
    seeds = iter(range(10_000))

    def send(stop):
        while not stop.wait(0.25):
            write_chest(tmp_path / "film.dcm", seed := next(seeds), elsewhere, ManufacturerModelName="AB"[seed % 2])
            if storescu(port, tmp_path / "film.dcm").returncode == 0:
                acknowledged.add(pydicom.dcmread(tmp_path / "film.dcm").SOPInstanceUID)

    def killed_once():
        sender = threading.Thread(target=send, args=[stop := threading.Event()])
        with as_command(tmp_path, port, *options):
            sender.start()
            time.sleep(4 * rng.random())
        stop.set()
        sender.join()

    for is_up in (True, False, True, False):
        with storescp(tmp_path / "pacs", pacs) if is_up else nullcontext():
            for _ in range(5):
                killed_once()

    def is_complete():
        found = medtta.open_run(tmp_path / "run").results
        sent = {
            it.SourceImageSequence[0].ReferencedSOPInstanceUID for it in held(tmp_path / "pacs") if "PixelData" in it
        }
        return acknowledged <= {it.sop_uid for it in found} and sent == {
            it.sop_uid for it in found if it.status == "accepted"
        }

    with storescp(tmp_path / "pacs", pacs), as_command(tmp_path, port, *options) as service:
        until(is_complete, 300)
        service.terminate()
        assert service.wait(60) == 0
    found = medtta.open_run(tmp_path / "run").results
    assert len(acknowledged) > 40 and len({it.sop_uid for it in found}) == len(found)
    assert all(it.mask and (tmp_path / "run" / it.mask).stat().st_size for it in found)
    assert len({it.SOPInstanceUID for it in held(tmp_path / "pacs")}) <= sum(it.status == "accepted" for it in found)
    assert "Traceback" not in (tmp_path / "serve.log").read_text()
