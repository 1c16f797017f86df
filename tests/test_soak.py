"""5,000 films through Orthanc and back, among odd peers and kills. With `-s`, it prints its figures."""

import json
import random
import socket
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from pacs import as_command, associate, fetch, film, free_port, orthanc, send, until
from pydicom import uid

import medtta
from medtta.io.derived import as_bytes

FILMS, KILLS, TIMED = 5000, 10, 100
CT = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage}


class Relay:
    """Between the service and Orthanc. While `is_faulty`, it now and then breaks a connection off, or freezes it."""

    def __init__(self, to):
        self.listening, self.to, self.is_faulty, self.rng = (
            socket.create_server(("127.0.0.1", 0)),
            to,
            True,
            random.Random(1),
        )
        self.faults = 0
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near, far = self.listening.accept()[0], socket.create_connection(("127.0.0.1", self.to))
                for ends in ((near, far, 0.002), (far, near, 0)):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.pass_on, args=ends, daemon=True).start()

    def pass_on(self, source, to, chance):
        with suppress(OSError), source:
            while chunk := source.recv(4096):
                if self.is_faulty and self.rng.random() < chance:
                    self.faults += 1
                    time.sleep(self.rng.choice([0, 10]))
                    break
                to.sendall(chunk)
            to.shutdown(socket.SHUT_RDWR)


def odd_peers(port, stop):
    for turn in range(10**6):
        with suppress(OSError, RuntimeError, AssertionError, AttributeError):
            with socket.create_connection(("127.0.0.1", port)) as peer:
                peer.sendall([b"", b"\x01\x00\x00\x00\x10\x00half", b"GET / HTTP/1.0\r\n\r\n"][turn % 3])
                associate(port, (uid.CTImageStorage, "2.25.1234"), called="ANOTHER")
                if stop.wait(4):
                    return
            send(port, *(film(turn, **CT, InstanceNumber=it) for it in range(5)))
        if stop.wait(0.5):
            return


@pytest.mark.stress
def test_a_long_run_among_odd_peers_and_kills_delivers_every_approved_mask_once(tmp_path):
    ours, theirs, status, rng, stop = free_port(), free_port(), free_port(), random.Random(0), threading.Event()
    relay, memory, seeds = Relay(theirs), [], iter(range(FILMS))
    (tmp_path / "quick.yaml").write_text("service: {idle_seconds: 3, send_seconds: 3}")
    options = "--send-to", f"ORTHANC@127.0.0.1:{relay.listening.getsockname()[1]}", "--status-port", status
    options += "--config", tmp_path / "quick.yaml"

    def stored(seed):
        look = (lambda it: it[:85]) if seed % 20 == 0 else (lambda it: it)
        return call("/instances", as_bytes(film(seed, look, ManufacturerModelName="ABCD"[seed % 4])))["ID"]

    def forward(instances):
        call("/modalities/medtta/store", json.dumps(instances).encode())

    def queued(queue):
        return float(
            next(it for it in fetch(status, "/metrics")[1].splitlines() if f'length{{queue="{queue}"' in it).split()[1]
        )

    def run_on(service, count):
        for _ in range(count // 20):
            forward([stored(next(seeds)) for _ in range(20)])
            until(lambda: queued("segmenting") < 40, 120)
            process = psutil.Process(service.pid)
            memory.append(sum(it.memory_info().rss for it in (process, *process.children())) / 1e9)

    threading.Thread(target=odd_peers, args=[ours, stop], daemon=True).start()
    with orthanc(tmp_path, theirs, ours) as call:
        for _ in range(KILLS):
            with as_command(tmp_path, ours, *options) as service:
                run_on(service, 200)
                time.sleep(rng.random())
        with as_command(tmp_path, ours, *options) as service:
            memory.clear()
            run_on(service, FILMS - TIMED - 200 * KILLS)
            relay.is_faulty, seconds = False, []
            until(lambda: not queued("segmenting") + queued("sending"), 600)
            for seed in seeds:
                instance, count = stored(seed), call("/statistics")["CountInstances"]
                started = time.monotonic()
                forward([instance])
                while seed % 20 and call("/statistics")["CountInstances"] == count and time.monotonic() < started + 5:
                    time.sleep(0.02)
                seconds += [time.monotonic() - started] * bool(seed % 20)
            until(lambda: not queued("segmenting") + queued("sending"), 60)
            assert fetch(status, "/health")[0] == 200
            service.terminate()
            assert service.wait(60) == 0
        stop.set()
        segs = {}
        for study in call("/studies?expand"):
            segs[study["MainDicomTags"]["StudyInstanceUID"]] = len(study["Series"]) - 1
        instances = call("/statistics")["CountInstances"]

    films = [it for it in medtta.open_run(tmp_path / "run").results if it.status != "skipped"]
    accepted, (early, late) = {it.study_uid for it in films if it.status == "accepted"}, np.array_split(memory[10:], 2)
    print(f"\n{len(films)} films, {len(accepted)} approved, {relay.faults} faults")
    print(f"{early.mean():.3f} GB, then {late.mean():.3f}; {np.percentile(seconds, [50, 95, 100]).round(2)} s")
    assert len(films) == FILMS and all(it.mask for it in films) and len(accepted) > 0.8 * FILMS
    assert segs == {it.study_uid: int(it.study_uid in accepted) for it in films} and instances == FILMS + len(accepted)
    assert late.mean() < 1.05 * early.mean() and "Traceback" not in (tmp_path / "serve.log").read_text()
