"""The service and its peers, on loopback."""

import http.client
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pydicom
from helpers import SHAPE, program
from pydicom import uid
from pynetdicom import AE, evt

import medtta
from medtta.imaging.phantoms import chest
from medtta.synthetic.dicom import synthetic_dicom


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def until(holds, seconds=40):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := holds():
                return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


def storescu(port, *files, options=()):
    command = [program("storescu"), "-aec", "MEDTTA", "--required", *options, "127.0.0.1", str(port), *files]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def film(seed, look=lambda it: it, **tags):
    return synthetic_dicom(look(chest(seed, SHAPE)[0]), str(seed), **tags)


def associate(port, *contexts, called="MEDTTA"):
    peer = AE("PACS")
    for context in contexts:
        peer.add_requested_context(*context)
    return peer.associate("127.0.0.1", port, ae_title=called)


def send(port, *datasets):
    association = associate(port, *{(it.SOPClassUID, uid.ExplicitVRLittleEndian) for it in datasets})
    assert [association.send_c_store(it).Status for it in datasets] == [0] * len(datasets)
    association.release()


def results(folder, count):
    until(lambda: len(medtta.open_run(folder / "run").results) >= count)
    return medtta.open_run(folder / "run").results


@contextmanager
def archive(answer=lambda event: 0):
    """Yields its address, and the list of what it has taken. `answer` gives each object's status."""
    taken, entity = [], AE("PACS")
    for kind in (uid.SegmentationStorage, uid.SecondaryCaptureImageStorage, uid.KeyObjectSelectionDocumentStorage):
        entity.add_supported_context(kind)

    def store(event):
        if (status := answer(event)) == 0:
            taken.append(event.dataset)
        return status

    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    try:
        yield f"PACS@127.0.0.1:{server.server_address[1]}", taken
    finally:
        server.shutdown()


def certificate_for_loopback(folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return key, certificate


def fetch(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("GET", path)
    with closing(connection), connection.getresponse() as answer:
        return answer.status, answer.read().decode()


@contextmanager
def in_process(folder, out="run", **options):
    """Yields the port."""
    stop, ports = threading.Event(), queue.SimpleQueue()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            medtta.serve, folder / out, state=folder / "state", port=0, stop=stop, on_ready=ports.put, **options
        )
        running.add_done_callback(lambda _: ports.put(None))
        try:
            yield ports.get() or running.result()
        finally:
            stop.set()
        running.result()


@contextmanager
def as_command(folder, port, *options):
    """Yields the process, once it listens. Its log goes to serve.log."""
    command = [
        sys.executable,
        "-m",
        "medtta",
        "serve",
        "--out",
        folder / "run",
        "--state",
        folder / "state",
        "--port",
        port,
    ]
    with (folder / "serve.log").open("a") as log:
        start = log.tell()
        process = subprocess.Popen([*map(str, command), *map(str, options)], stderr=log, start_new_session=True)
    try:
        until(lambda: process.poll() is not None or "Listening" in (folder / "serve.log").read_text()[start:])
        assert process.poll() is None, (folder / "serve.log").read_text()
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def storescp(folder, port, *options):
    folder.mkdir(exist_ok=True)
    with subprocess.Popen([program("storescp"), "--unique-filenames", *options, "-od", folder, str(port)]) as process:
        try:
            until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
            yield
        finally:
            process.kill()


def held(folder):
    return [
        pydicom.dcmread(path, force=True) for path in sorted(folder.glob("*"), key=lambda it: it.stat().st_mtime_ns)
    ]


@contextmanager
def orthanc(folder, dicom_port, service_port):
    """Yields a function that calls its REST API."""
    port = free_port()
    config = {
        "HttpPort": port,
        "DicomPort": dicom_port,
        "DicomAet": "ORTHANC",
        "StorageDirectory": str(folder / "orthanc"),
    }
    config |= {"DicomModalities": {"medtta": ["MEDTTA", "127.0.0.1", service_port]}, "RemoteAccessAllowed": False}
    config |= {"Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"], "SyncStorageArea": False}
    (folder / "orthanc.json").write_text(json.dumps(config))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        with opener.open(f"http://127.0.0.1:{port}{path}", body) as answer:
            return json.load(answer)

    with subprocess.Popen([program("Orthanc"), folder / "orthanc.json"], stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: call("/system"))
            call.dicomweb = f"http://127.0.0.1:{port}/dicom-web"
            yield call
        finally:
            process.kill()


def is_timestamped(log):
    return all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} ", line) for line in log.splitlines())
