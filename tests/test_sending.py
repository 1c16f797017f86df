"""The service's results on their way to a PACS, and their withdrawal."""

import socket
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import edit, rows
from pacs import archive, certificate_for_loopback, film, free_port, in_process, orthanc, results, send, until
from pydicom import uid

import medtta


def test_what_is_withdrawn_is_listed_noted_and_sent_again_once_it_stands_again(tmp_path, cli):
    run = tmp_path / "run"
    with (
        archive() as (address, taken),
        in_process(tmp_path, send_to=address, rejection_notes=True, method="none") as port,
    ):

        def after(verb, count):
            medtta.decide(run, file, verb)
            until(lambda: len(taken) == count and (taken[-1].Modality == "KO" or len(rows(run / "sent.csv")) == segs()))
            return taken[-1]

        def segs():
            return sum(it.Modality == "SEG" for it in taken)

        def named(note):
            return note.ContentSequence[-1].ReferencedSOPSequence[0].ReferencedSOPInstanceUID

        send(port, film(1))
        until(lambda: rows(run / "sent.csv"))
        file, first = results(tmp_path, 1)[0].file, taken[0]
        note = after("reject", 2)
        assert (named(note), note.ConceptNameCodeSequence[0].CodeValue) == (first.SOPInstanceUID, "113001")
        assert (note.PatientID, note.StudyInstanceUID) == (first.PatientID, first.StudyInstanceUID)
        again = after("undo", 3)
        assert again.PixelData == first.PixelData and again.SOPInstanceUID != first.SOPInstanceUID
        edit(run / f"masks/{file}.png")
        corrected = after("accept", 4)
        assert named(after("undo", 5)) == corrected.SOPInstanceUID
    listed = [first.SOPInstanceUID, corrected.SOPInstanceUID]
    assert [it["seg_uid"] for it in rows(run / "withdrawn.csv")] == listed and "withdrawn.csv" in medtta.open_run(
        run
    ).notes[0]
    assert listed[1] in cli("withdrawn", run, "--clear", listed[0]).stdout and len(rows(run / "withdrawn.csv")) == 1
    assert medtta.withdrawn(run, clear="all") == rows(run / "withdrawn.csv") == medtta.open_run(run).notes == []


def test_a_film_that_moves_to_another_patient_gets_new_results_and_the_old_are_withdrawn(tmp_path):
    with archive() as (address, taken), in_process(tmp_path, send_to=address, format="overlay", method="none") as port:
        for count, patient in enumerate(["WRONG", "RIGHT", "WRONG"], 1):
            send(port, film(1, PatientID=patient))
            until(lambda count=count: len(rows(tmp_path / "run/sent.csv")) == 2 * count)
            listed = {it.seg_uid for it in medtta.withdrawn(tmp_path / "run")}
            assert listed == {it.SOPInstanceUID for it in taken if it.PatientID != patient}
    assert [it.SOPClassUID for it in taken[:2]] == [uid.SegmentationStorage, uid.SecondaryCaptureImageStorage]
    assert len({it.SOPInstanceUID for it in taken}) == 4
    assert sorted(it.reason_code for it in results(tmp_path, 2)) == ["", "moved"]


def test_a_result_that_the_pacs_wont_take_holds_up_no_other_and_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("medtta.service.sender._back_off", lambda _: 0.2)
    monkeypatch.setattr("medtta.service.sender.MOST_TRIES", 2)
    tries, is_mended = [], False

    def answer(event):
        tries.append(patient := event.dataset.PatientID)
        if patient == "aborted" and not is_mended:
            event.assoc.abort()
        return 0 if is_mended else {"aborted": 0xA700, "refused": 0xC000}.get(patient, 0)

    with archive(answer) as (address, taken):
        with in_process(tmp_path, send_to=address, method="none") as port:
            send(port, film(1, PatientID="aborted"), film(2, PatientID="refused"))
            until(lambda: tries.count("aborted") > 2)  # While nothing gets through, the PACS may be at fault.
            send(port, film(3))
            until(lambda: len(rows(tmp_path / "run/undelivered.csv")) == 2)
        assert len(taken) == tries.count("refused") == 1
        is_mended = True
        with in_process(tmp_path, send_to=address, method="none"):
            until(lambda: len(rows(tmp_path / "run/sent.csv")) == 3)
    assert rows(tmp_path / "run/undelivered.csv") == []


@contextmanager
def freezing_once(address):
    """A relay that stops reading in the middle of the first object."""
    listening, frozen = socket.create_server(("127.0.0.1", 0)), []
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)

    def relay(source, to, most):
        with source, to:
            while most > 0 and (chunk := source.recv(4096)):
                most -= len(chunk)
                to.sendall(chunk)
            if most <= 0:
                frozen.append(True)
                time.sleep(60)

    def accept():
        for most in (20_000, *[1e9] * 20):
            near, far = listening.accept()[0], socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
            for ends in ((near, far, most), (far.dup(), near.dup(), 1e9)):
                threading.Thread(target=lambda ends=ends: quietly(relay, *ends), daemon=True).start()

    def quietly(step, *given):
        try:
            step(*given)
        except OSError:
            return

    threading.Thread(target=quietly, args=[accept], daemon=True).start()
    with listening:
        yield f"PACS@127.0.0.1:{listening.getsockname()[1]}", frozen


def test_a_pacs_that_freezes_in_the_middle_of_an_object_is_tried_again(tmp_path):
    options = {"format": "overlay", "method": "none", "config": {"service": {"send_seconds": 2}}}
    with (
        archive() as (address, taken),
        freezing_once(address) as (relay, frozen),
        in_process(tmp_path, send_to=relay, **options) as port,
    ):
        send(port, film(1))
        until(lambda: len(taken) == 2)
    assert frozen


def test_orthanc_takes_results_by_dicomweb(tmp_path):
    with (
        orthanc(tmp_path, free_port(), free_port()) as call,
        in_process(tmp_path, send_to=call.dicomweb, format="overlay") as port,
    ):
        send(port, film(1))
        until(lambda: len(rows(tmp_path / "run/sent.csv")) == 2)
        held = {call(f"/instances/{it}")["MainDicomTags"]["SOPInstanceUID"] for it in call("/instances")}
    assert held == {it["seg_uid"] for it in rows(tmp_path / "run/sent.csv")}


def test_dicomweb_shows_its_token_only_to_a_server_whose_certificate_holds(tmp_path, monkeypatch, caplog):
    tokens, answers = [], [(200, "text/html"), (409, "application/dicom+json"), (200, "application/dicom+json")]

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, kind = answers[len(tokens)]
            tokens.append(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()

    key, certificate = certificate_for_loopback(tmp_path)
    (tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate, key)
    monkeypatch.setenv("MEDTTA_DICOMWEB_TOKEN", "s3cret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"send_to": f"https://127.0.0.1:{server.server_address[1]}/web", "method": "none"}
        with in_process(tmp_path, **options) as port:
            send(port, film(1), film(2))
            results(tmp_path, 2)
            until(lambda: "certificate verify failed" in caplog.text)
        assert tokens == []
        with in_process(tmp_path, tls_ca=certificate, **options):
            until(lambda: rows(tmp_path / "run/sent.csv"))
        server.shutdown()
    assert tokens == ["Bearer s3cret"] * 3 and "s3cret" not in caplog.text
    assert [it["why"] for it in rows(tmp_path / "run/undelivered.csv")] == ["it answered with HTTP status 409"]
    with pytest.raises(medtta.MedttaError, match="in the clear"):
        medtta.serve(tmp_path / "other", state=tmp_path / "state", send_to="http://pacs.invalid/web")


def test_a_restart_says_what_it_means_and_a_new_run_folder_strands_nothing(tmp_path):
    with in_process(tmp_path, send_to=f"AWAY@127.0.0.1:{free_port()}", method="none") as port:
        send(port, film(1))
        results(tmp_path, 1)
    with in_process(tmp_path, min_confidence=0.999, method="none"):
        run = medtta.open_run(tmp_path / "run")
    assert (
        run.results[0].status == "accepted"
        and "1 earlier masks keep" in run.notes[0]
        and "1 that are waiting stay" in run.notes[1]
    )
    with archive() as (address, taken), in_process(tmp_path, out="next", send_to=address, keep_days=0, method="none"):
        until(lambda: taken and not any(tmp_path.glob("run/received/**/*.dcm")))
