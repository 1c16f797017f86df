import json
import subprocess
import sys

import pytest
from helpers import ROOT, rows, write_export
from typer.testing import CliRunner

import medtta
from medtta.cli.commands import app
from medtta.synthetic.sample import write_sample


@pytest.mark.stress
def test_the_demo_flags_the_odd_studies_and_scores_the_rest(cli, tmp_path):
    done = cli("demo", cwd=tmp_path)
    assert done.returncode == 0 and "synthetic" in done.stdout
    assert (tmp_path / "demo_run_input/dicom/room/chest1.dcm").exists()  # For `medtta review`
    flagged = {row["file"] for row in rows(tmp_path / "demo_run/flagged.csv")}
    assert flagged == {"mobile/odd/blank.dcm", "mobile/odd/cut_off.dcm", "plate/odd/limb.dcm", "room/odd/white_out.dcm"}
    plate = next(it for it in medtta.open_run(tmp_path / "demo_run").scanners if "Plate" in it.scanner)
    assert plate.expected_dice_after > plate.expected_dice_before + 0.03
    assert [float(row["dice_accepted"]) > 0.92 for row in rows(tmp_path / "demo_run/evaluation.csv")] == [True] * 4


def test_a_run_folder_has_a_row_for_every_file(sample, sample_run):
    table = rows(sample_run.path / "results.csv")
    assert len(table) == sum(path.is_file() for path in (sample / "dicom").rglob("*"))
    for row in table:
        assert row["mask"].partition("/")[0] == {"accepted": "masks", "abstained": "abstained"}.get(row["status"], "")
        assert bool(row["reason"]) == (row["status"] != "accepted")
        assert not row["mask"] or (sample_run.path / row["abstention_mask"]).is_file()
    description = json.loads((sample_run.path / "run.json").read_text())
    assert description.keys() >= {"format_version", "versions", "model_hash", "settings", "counts", "timings"}
    assert medtta.open_run(sample_run.path).flagged == sample_run.flagged


def test_sample_data_is_what_the_code_draws(sample, tmp_path):
    write_sample(tmp_path)
    files = sorted(path.relative_to(sample) for path in sample.rglob("*") if path.is_file())
    assert files == sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file())
    assert sum((sample / file).stat().st_size for file in files) < 5_000_000
    for file in (file for file in files if file.suffix == ".dcm"):
        assert (medtta.LoadRadiograph()(sample / file) - medtta.LoadRadiograph()(tmp_path / file)).abs().max() < 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": "nowhere"}, "nowhere does not exist"),
        ({"method": "tnet"}, "'tent'.*not 'tnet'"),
        ({"format": "png,jpeg"}, "not 'jpeg'"),
        ({"config": {"tent": {"learning_rte": 1}}}, "did you mean 'tent.learning_rate'"),
        ({"config": {"min_confidence": 90}}, "min_confidence"),
        ({"config": "absent.yaml"}, "absent.yaml"),
        ({"model": "absent"}, "absent does not exist; give a bundle"),
        ({"model": ROOT / "tests"}, "not a MONAI bundle"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:first"}, "unknown device"),
        ({"config": {"model": {"value_range": [5, 5]}}}, "black and white must differ"),
    ],
)
def test_a_run_that_cant_start_says_why_and_writes_nothing(sample, tmp_path, options, message):
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.adapt(**{"input": sample / "dicom", "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("arguments", [["adapt", "nowhere", "--out", "run"], ["flagged", "."], ["state", "list", "."]])
def test_errors_are_one_line_with_status_2(cli, tmp_path, arguments):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), done.stdout) == (2, 1, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: tent\nmethod: sar", "line 2 gives 'method' a second time"),
        ("polarity:\n  Acme: MONOCHROME1\n  ACME: MONOCHROME2", "a second time"),
        ("seed: 2026-13-45", "month"),
        ("seed: !!int x", "can't read"),
        ("workers: yes", "workers: it can't be yes or no"),
        ("1: 2", "setting 1"),
        ("[a]: 2", "can't read"),
        ("false", "name: value"),
        ("[" * 5000, "can't read"),
        ("tent: {learning_rate: .nan}", "finite"),
    ],
)
def test_bad_yaml_gets_a_message(sample, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.scan(sample / "dicom", config=tmp_path / "bad.yaml")


def test_scripts_get_json(sample, sample_run, tmp_path):
    def printed(*arguments):
        return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)

    assert len(printed("scan", sample / "dicom")["scanners"]) == 3
    assert [it["file"] for it in printed("flagged", sample_run.path)] == [it.file for it in sample_run.flagged]
    run = printed("adapt", sample / "dicom/room/chest1.dcm", "--out", tmp_path)
    assert run["counts"]["accepted"] == 1 and run["started"] < run["ended"]
    assert printed("evaluate", tmp_path, "--labels", sample / "labels/room")["overall"]["dice"] > 0.9


def test_a_run_that_read_no_radiograph_does_not_exit_0(cli, sample, tmp_path):
    done = cli("adapt", sample / "dicom/export.log", "--out", tmp_path / "run")
    assert done.returncode == 1 and "no radiograph was read" in done.stderr


def test_commands_without_a_network_never_import_torch(sample, sample_run):
    calls = "medtta.scan(sys.argv[1]), medtta.flagged(sys.argv[2]), medtta.evaluate"
    script = f"import medtta.cli, sys; {calls}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, sample, sample_run.path]).returncode == 0


@pytest.mark.parametrize("method", ["auto", "adabn", "tent", "sar", "itta"])
def test_each_methods_config_spells_out_its_defaults(method):
    settings = medtta.Settings.load(ROOT / "configs" / f"{method}.yaml")
    assert settings.model_dump() == medtta.Settings(method=method).model_dump()
    assert settings.for_method.model_fields_set


def test_long_commands_say_how_far_they_are(bundle, tmp_path, monkeypatch):
    def told(*arguments):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stderr.splitlines()

    export, run = write_export(tmp_path / "export", scanners=["A"], each=5), tmp_path / "run"
    folder, labels = export / "dicom", ["--labels", export / "labels"]
    medtta.adapt(folder, run, model=bundle, method="none")
    monkeypatch.setattr("medtta.progress.TELL_SECONDS", 1000)
    assert told("evaluate", run, *labels) == []
    adapt = "adapt", folder, "--model", bundle, "--method", "none", "--out"
    assert told(*adapt, tmp_path / "quick") == ["Loading the model"]
    monkeypatch.setattr("medtta.progress.TELL_SECONDS", 0)
    assert "Segmenting: radiograph 5 of 5" in told(*adapt, tmp_path / "slow")
    assert "Reading headers: file 5" in told("scan", folder)
    assert told("evaluate", run, *labels) == [f"Scoring: radiograph {it} of 5" for it in range(1, 6)]
    assert "Scoring: radiograph 5 of 5" in told("calibrate", run, *labels, "--state", tmp_path / "state", "--rate", 0.5)
    assert "Writing: picture 2 of 2" in told("sample", run, "--count", 2, "--out", tmp_path / "sample")
    assert "Trying the model: setting 3" in told("check", bundle, folder / "A0.dcm", "--out", tmp_path / "it.yaml")
    exporting = told("export", run, "--scanner", "A", "--steps", 1, "--out", tmp_path / "it")
    assert {"Loading the model", "Reading: radiograph 5 of 5", "Training: step 1 of 1"} <= set(exporting)
