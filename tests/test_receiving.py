"""Odd peers, odd files and a year's running: none stops the service."""

import os
import shutil
import socket
import threading
import time

import pytest
from helpers import rows
from pacs import archive, associate, fetch, film, free_port, in_process, results, send, until
from prometheus_client.parser import text_string_to_metric_families
from pydicom import uid
from pynetdicom.sop_class import Verification

import medtta
from medtta.engine.runner import Runner
from medtta.synthetic.dicom import save

DX = uid.DigitalXRayImageStorageForPresentation


def received(folder):
    return [*folder.glob("run/received/**/*.dcm")]


def test_the_syntax_is_one_that_is_decoded_without_loss_and_the_called_title_is_checked(tmp_path):
    private, plain, lossy = "2.25.1234", uid.ExplicitVRLittleEndian, uid.JPEGBaseline8Bit
    with in_process(tmp_path, method="none") as port:
        association = associate(
            port, (DX, [private, lossy, plain]), (DX, private), (DX, lossy), (uid.CTImageStorage, private)
        )
        assert [it.transfer_syntax[0] for it in association.accepted_contexts] == [plain, lossy, private]
        association.release()
        assert associate(port, (Verification,), called="ANOTHER").is_rejected
        send(port, film(1, SOPClassUID="1.3.46.670589.2.3.1.1"))
        assert results(tmp_path, 1)[0].status == "accepted"


def stalled(port):
    """In the middle of a PDU."""
    peer = socket.create_connection(("127.0.0.1", port), timeout=20)
    peer.sendall(b"\x01\x00\x00\x00\x10\x00half")
    return peer


def test_peers_that_stall_or_stay_silent_lose_their_place_and_hold_up_no_stop(tmp_path):
    with in_process(tmp_path, method="none", config={"service": {"idle_seconds": 1}}) as port, stalled(port) as peer:
        assert peer.recv(100)[:1] in (b"", b"\x07")  # Closed, or aborted
    with in_process(tmp_path, method="none", config={"service": {"idle_seconds": 600}}) as port:
        peers = [stalled(port), *(socket.create_connection(("127.0.0.1", port)) for _ in range(40))]
        send(port, film(1))
    for peer in peers:
        peer.close()
    assert not [it for it in threading.enumerate() if not it.daemon and "DUL" in type(it).__name__]


def test_what_is_no_radiograph_gets_its_row_at_once_and_is_not_kept(tmp_path):
    with in_process(tmp_path, method="none") as port:
        send(port, *(film(it, Modality="CT", SOPClassUID=uid.CTImageStorage) for it in range(5)))
        assert [it["status"] for it in rows(tmp_path / "run/results.csv")] == ["skipped"] * 5 and not received(tmp_path)


def test_a_film_that_fails_for_a_passing_cause_is_tried_again(tmp_path, monkeypatch):
    predict, failures = Runner._predict, iter(range(1))

    def short_of_memory_once(*given, **named):
        if next(failures, None) is not None:
            raise MemoryError
        return predict(*given, **named)

    monkeypatch.setattr(Runner, "_predict", short_of_memory_once)
    with in_process(tmp_path, method="none") as port:
        send(port, film(1))
        assert results(tmp_path, 1)[0].reason_code == "out_of_memory"
        until(lambda: results(tmp_path, 1)[0].status == "accepted")
    assert [it["status"] for it in rows(tmp_path / "run/results.csv")] == ["accepted"]


def test_serial_numbers_that_differ_for_every_patient_make_one_scanner_and_real_ones_two(tmp_path):
    with in_process(tmp_path, method="none") as port:
        for seed in range(8):
            send(port, film(seed, ManufacturerModelName="Anon", DeviceSerialNumber=f"X{seed}"))
            send(port, film(20 + seed, ManufacturerModelName="Real", DeviceSerialNumber=f"S{seed % 2}"))
            results(tmp_path, 2 * seed + 2)
        until(lambda: len({it.scanner for it in results(tmp_path, 16)}) == 3)
    counts = {it.scanner: it.history.count for it in medtta.list_state(tmp_path / "state")}
    assert counts == {"Synthetic Anon": 8, "Synthetic Real S0": 4, "Synthetic Real S1": 4}


def test_the_watched_folder_may_be_made_anew_and_get_odd_names_and_hollow_copies(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("medtta.service.watcher.QUIET_SECONDS", 0.1)
    (folder := tmp_path / "in").mkdir()
    save(film(3), tmp_path / "whole.dcm")
    content = (tmp_path / "whole.dcm").read_bytes()
    with in_process(tmp_path, watch=folder, method="none"):
        time.sleep(1)
        save(film(1), folder / os.fsdecode(b"M\xfcller.dcm"))
        results(tmp_path, 1)
        shutil.rmtree(folder)
        (folder / "lost+found").mkdir(0o000, parents=True)
        (folder / "copy.dcm").write_bytes(content[:30_000].ljust(len(content), b"\0"))
        save(film(2), folder / "next.dcm")
        results(tmp_path, 2)
        time.sleep(1)
        (folder / "copy.dcm").write_bytes(content)
        found = results(tmp_path, 3)
    assert [it.status for it in found] == ["accepted"] * 3 and found[2].file == "copy.dcm" and "ller" not in caplog.text


def test_a_clock_that_jumps_deletes_nothing_and_a_deleted_film_can_be_sent_again(tmp_path, monkeypatch):
    with archive() as (address, taken):
        options = {"send_to": address, "method": "none"}
        with in_process(tmp_path, **options) as port:
            send(port, film(1))
            until(lambda: rows(tmp_path / "run/sent.csv"))
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() + 400 * 86_400)
            with in_process(tmp_path, keep_days=2, **options):
                assert received(tmp_path)
        with in_process(tmp_path, keep_days=0.5, **options) as port:  # The stop counted as a day.
            assert not received(tmp_path)
            send(port, film(1))
            until(lambda: len(taken) == 2)
    assert received(tmp_path) and taken[0] == taken[1] and len(results(tmp_path, 1)) == 1


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(f"\0medtta-test-{os.getpid()}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@medtta-test-{os.getpid()}")
        channel.settimeout(1)
        yield channel


def test_health_metrics_and_the_watchdog_show_what_has_stopped(tmp_path, monkeypatch, systemd):
    status, may_go_on, learn = free_port(), threading.Event(), Runner.learn
    monkeypatch.setattr(Runner, "learn", lambda *given: may_go_on.wait(60) and learn(*given))
    options = {"send_to": f"AWAY@127.0.0.1:{free_port()}", "config": {"service": {"stall_seconds": 2}}}
    with in_process(tmp_path, status_port=status, method="none", **options) as port:
        assert fetch(status, "/health")[0] == 200 and [systemd.recv(99) for _ in range(2)] == [
            b"READY=1",
            b"WATCHDOG=1",
        ]
        send(port, film(1, PatientName="Zyxwv^Qponm", PatientID="ID7731"))
        until(lambda: fetch(status, "/health") == (503, '{"hung": ["segmenting"], "blocked": []}'))
        with pytest.raises(TimeoutError):
            for _ in range(100):
                systemd.recv(99)
        may_go_on.set()
        until(lambda: fetch(status, "/health") == (503, '{"hung": [], "blocked": ["sending from run"]}'))
        assert systemd.recv(99) == b"WATCHDOG=1"  # No restart brings a PACS back.
        text = until(lambda: (it := fetch(status, "/metrics")[1]).count("Synthetic") and it)
    figures = {
        (it.name, *it.labels.values()): it.value
        for family in text_string_to_metric_families(text)
        for it in family.samples
    }
    assert figures["medtta_films", "accepted"] == figures["medtta_queue_length", "sending"] == 1
    assert figures["medtta_queue_age_seconds", "sending"] > 1 and figures["medtta_scanner_drift", "Synthetic"] == 0
    assert figures["medtta_scanner_confidence", "Synthetic"] > 0.9 and "Zyxwv" not in text and "ID7731" not in text
