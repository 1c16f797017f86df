"""A real scheduler and two worker processes, on loopback."""

import json
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from distributed import Client
from helpers import SMALL, network, outputs, write_export

import medtta
from medtta.pipeline.local import Threads


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", tmp_path / "scheduler.json"]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads((tmp_path / "scheduler.json").read_text())["address"], workers, scheduler


@pytest.mark.stress
def test_results_equal_the_local_runs_even_when_a_worker_is_killed(cluster, tmp_path):
    address, workers, _ = cluster
    folder = write_export(tmp_path / "export", ["A", "B"], 3) / "dicom"
    write_export(tmp_path / "export", ["A"], 17)

    def kill_part_way():
        deadline = time.monotonic() + 200
        while time.monotonic() < deadline and not all(any(tmp_path.glob(f"tent/masks/{name}*")) for name in "AB"):
            time.sleep(0.01)
        workers[0].kill()

    killer = threading.Thread(target=kill_part_way, daemon=True)
    killer.start()
    for method in ("none", "tent"):
        remote = medtta.adapt(folder, tmp_path / method, method=method, scheduler=address)
        assert outputs(remote.path) == outputs(medtta.adapt(folder, tmp_path / f"local {method}", method=method).path)
    assert [worker.poll() for worker in workers] == [-9, None]


class CutOff(BaseException):
    """Like a worker's death, it gets past every handler."""


@pytest.mark.parametrize("options", [{"method": "auto"}, {"method": "tent"}, {"method": "sar", "episode": "image"}])
def test_tasks_that_are_cut_off_at_every_write_and_run_again_give_an_unbroken_run(
    export, tmp_path, monkeypatch, options
):
    options = {"model": network("BatchUNet"), "preprocessing": SMALL} | options
    unbroken = medtta.adapt(export / "dicom", tmp_path / "unbroken", **options)
    tried, rename = set(), Path.replace

    def cut_off_once(write):
        if write not in tried:
            tried.add(write)
            raise CutOff

    def renaming(partial, path):
        content = partial.read_bytes()
        partial.with_name(f".{uuid.uuid4().hex}.partial").write_bytes(content)  # The dead don't clear up.
        cut_off_once((path, content))
        return rename(partial, path)

    def as_dask_does(threads, task, line):
        """Nothing comes back from a task until it has ended."""
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", renaming)
            while True:
                with suppress(CutOff):
                    for event in [*task(threads.worker), line]:
                        threads.events.put(event)
                    return

    monkeypatch.setattr(Threads, "submit", as_dask_does)
    monkeypatch.setattr(Threads, "may_lose_tasks", True)
    run = medtta.adapt(export / "dicom", tmp_path / "run", **options)
    assert len(tried) >= 18 and run.results == unbroken.results  # Equal masks are stored once.
    assert outputs(run.path) == outputs(unbroken.path) and not any(run.path.rglob("*.partial"))


@pytest.mark.parametrize(("lost", "message"), [("scheduler", "scheduler was lost"), ("workers", "no worker")])
@pytest.mark.stress
def test_a_lost_cluster_ends_the_run_with_a_message(cluster, tmp_path, monkeypatch, lost, message):
    address, workers, scheduler = cluster
    folder = write_export(tmp_path / "export", ["A"], 2) / "dicom"
    monkeypatch.setattr("medtta.pipeline.cluster.WORKER_WAIT_SECONDS", 3)

    def kill(*_):
        for process in [scheduler] if lost == "scheduler" else workers:
            threading.Timer(0.5, process.kill).start()

    with pytest.raises(medtta.MedttaError, match=f"{message}.*same command"):
        medtta.adapt(folder, tmp_path / "run", scheduler=address, progress=kill)
