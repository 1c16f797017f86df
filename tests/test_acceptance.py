"""Signing a model off at a site: `sample`, groups, requirements, acceptance.html, and other tools' masks."""

import html
import shutil

import numpy as np
import pytest
from helpers import rows, write_chest, write_png
from phantom_models import elsewhere
from PIL import Image
from scipy import ndimage, stats

import medtta
from medtta.evaluation.groups import is_worse
from medtta.evaluation.measures import interval, paired_interval, share_interval
from medtta.evaluation.sampling import in_proportion

MARKUP = "=<b>Ward</b>"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A scanner of 18 and one of 6, whose labels are too wide. Its pictures are AP, and its patients are two each."""
    folder = tmp_path_factory.mktemp("site")
    for seed in range(24):
        is_small = seed >= 18
        tags = {"ManufacturerModelName": "Small" if is_small else "Large", "ViewPosition": "AP" if is_small else "PA"}
        tags |= {"PatientID": f"SECRET{seed // 2 if is_small else 50 + seed}", "PatientName": "Roe^Jane"}
        tags |= {"PatientAge": f"0{20 + 3 * seed}Y", "InstitutionName": MARKUP} if seed % 2 else {}
        lungs = write_chest(folder / f"in/roe{seed}.dcm", seed, **tags)
        write_png(folder / f"labels/roe{seed}.png", ndimage.binary_dilation(lungs, iterations=4) if is_small else lungs)
    (folder / "in/notes.txt").write_text("no picture")
    medtta.adapt(folder / "in", folder / "run", method="none")
    return folder


@pytest.fixture
def site(made, tmp_path):
    return shutil.copytree(made, tmp_path / "site")


def test_a_sample_is_one_a_patient_without_masks_and_is_weighted_by_its_scanners(site, cli):
    whole = medtta.evaluate(site / "run", labels=site / "labels", out=site / "whole").overall.dice
    done = cli("sample", site / "run", "--count", 8, "--out", site / "sample")
    picked = rows(site / "sample/sample.csv")
    assert "it can promise" in " ".join(done.stdout.split()) and not (site / "sample/model_masks").exists()
    assert sorted(float(it["weight"]) for it in picked) == [3] * 8

    more = medtta.sample(site / "run", count=7, out=site / "more", with_masks=True, seed=0)
    assert {*more.files} < {it["file"] for it in picked} and len([*site.glob("more/model_masks/*")]) == 7
    assert medtta.sample(site / "run", count=30, out=site / "all").scanners["Synthetic Small"] == (3, 6)

    for it in rows(site / "all/sample.csv"):
        if "Small" in it["scanner"] or it["file"] in more.files:
            assert Image.open(site / "all" / it["image"]).size == (128, 160)
            shutil.copy(
                site / "labels" / it["file"].replace(".dcm", ".png"),
                site / "all/labels" / it["image"].removeprefix("images/"),
            )
    evaluation = medtta.evaluate(site / "run", labels=site / "all/labels")
    large, small = evaluation.scanners
    assert evaluation.overall.dice == pytest.approx(0.75 * large.dice + 0.25 * small.dice) and (large.n, small.n) == (
        5,
        3,
    )
    assert abs(evaluation.overall.dice - whole) < 0.005 < whole - np.mean([it.dice for it in evaluation.files])
    made = medtta.calibrate(site / "run", labels=site / "all/labels", state=site / "state", rate=0.9)
    assert made.labelled < 8 and "more than its share" in made.notes[0]


def test_one_placeholder_id_for_all_is_not_one_patient(tmp_path):
    for seed in range(7):
        write_chest(tmp_path / f"in/{seed}", seed, PatientID="ANON")
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", method="none")
    assert len(medtta.sample(run.path, count=7, out=tmp_path / "sample").files) == 7


def test_groups_by_tag_age_and_a_users_table(site, cli):
    (site / "wards.csv").write_text(
        "Our list\nFile name;Ward\n" + "".join(f"roe{it};{'ICU' if it % 3 else 'icu '}\n" for it in range(9))
    )
    by = f"viewposition,age,InstitutionName,PatientID,{site / 'wards.csv'}:Ward"
    done = cli("evaluate", site / "run", "--labels", site / "labels", "--by", by)
    table = rows(site / "run/evaluation_groups.csv")

    def counts(tag):
        return {it["value"]: int(it["n"]) for it in table if it["tag"] == tag}

    assert [*table[0]][:-1] == ["tag", "value", *rows(site / "run/evaluation.csv")[0]]
    assert counts("age") == {"18 to 39": 3, "40 to 59": 4, "60 to 79": 3, "80 or more": 2, "unknown": 12}
    assert counts("InstitutionName") == {f"'{MARKUP}": 12, "unknown": 12} and [*counts("Ward").values()] == [9, 15]
    assert [(it["tag"], it["value"]) for it in table if it["clearly_worse"]] == [("ViewPosition", "AP")]
    assert "Clearly worse than the rest: ViewPosition AP" in done.stdout
    page = (site / "run/acceptance.html").read_text()
    assert html.escape(MARKUP) in page and not any(
        it in page.casefold() for it in ("<b>ward", "secret", "roe1", "roe^", str(site))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "PatientSx"}, "can't group by 'PatientSx'.*PatientSex"),
        ({"by": "wards.csv:Room"}, "its columns are file, Ward"),
        ({"require": "speed=3"}, "choose from: dice, coverage, failures, hd95"),
        ({"require": "dice=95"}, "from 0 to 1"),
        ({"masks": "labels"}, "give --masks, --images and --out, and no run"),
    ],
)
def test_an_unknown_tag_or_requirement_lists_the_choices(site, monkeypatch, options, message):
    monkeypatch.chdir(site)
    (site / "wards.csv").write_text("file,Ward\nroe1,A")
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.evaluate("run", labels="labels", **options)


def test_requirements_are_judged_by_mean_and_bound_and_the_page_prints(site, cli, browser):
    def status(asked):
        return cli("evaluate", site / "run", "--labels", site / "labels", "--require", asked).returncode

    assert (status("dice=0.99"), status("dice=0.9,coverage=0.95,failures=0.3")) == (1, 0)
    asked = medtta.evaluate(
        site / "run", labels=site / "labels", require={"dice": 0.87, "coverage": 0.95, "hd95": 0.1}
    ).requirements
    assert [it.verdict for it in asked] == ["met", "met by the mean only", "not met"]
    assert asked[0].missed_by == ["Synthetic Small"]
    assert asked[1].bound == pytest.approx(stats.binomtest(24, 24).proportion_ci().low)
    with browser.new_page() as page:
        page.goto(shutil.copy(site / "run/acceptance.html", site / "alone.html").as_uri())
        assert page.inner_text(".verdict") == "Not all requirements are met." and page.pdf().startswith(b"%PDF")
        assert page.evaluate("[...document.images].map(it => it.naturalWidth > 0)") == [True] * 6
        assert medtta.open_run(site / "run").model_hash in page.inner_text("#provenance")
        assert page.inner_text("#left-out").split()[-1] == "1"


def test_the_dice_before_adapting_is_that_of_a_run_without(bundle, tmp_path):
    for seed in range(4):
        write_png(tmp_path / f"labels/{seed}.png", write_chest(tmp_path / f"in/{seed}.dcm", seed, elsewhere))
    none, adabn = (
        medtta.evaluate(
            medtta.adapt(tmp_path / "in", tmp_path / it, model=bundle, method=it).path, labels=tmp_path / "labels"
        ).overall
        for it in ("none", "adabn")
    )
    assert adabn.dice_before == pytest.approx(none.dice, abs=0.005) and adabn.dice > none.dice + 0.02


def test_another_tools_masks_are_scored_by_the_same_rules(site, cli):
    ours = {it.file: (it.dice, it.hd95_mm) for it in medtta.evaluate(site / "run", labels=site / "labels").files}
    masks = shutil.copytree(site / "run/masks", site / "theirs")
    (masks / "roe0.dcm.png").unlink()
    write_png(masks / "roe1.dcm.png", np.zeros((160, 128)))
    theirs = medtta.evaluate(masks=masks, images=site / "in", labels=site / "labels", out=site / "scores")
    assert {it.file: (it.dice, it.hd95_mm) for it in theirs.files} == ours | dict.fromkeys(
        ["roe0.dcm", "roe1.dcm"], (0, None)
    )
    folders = "--masks", masks, "--images", site / "in", "--labels", site / "labels", "--out", site / "scores"
    assert cli("evaluate", *folders, "--by", "ViewPosition").returncode == 0
    assert "another tool" in (site / "scores/acceptance.html").read_text()


def test_another_tools_classes_are_scored_too(site):
    run = medtta.adapt(site / "in/roe1.dcm", site / "anatomy", model="anatomy", method="none")
    maps = shutil.copytree(run.path / "labelmaps", site / "maps")
    options = {"images": site / "in/roe1.dcm", "out": site / "scores", "classes": "right lung,left lung,heart"}
    assert medtta.evaluate(masks=maps, labels=maps, **options).overall.classes == {
        "right lung": 1,
        "left lung": 1,
        "heart": 1,
    }


def dice_like(rng, shape):
    """With a long lower tail, as real scores have. Its mean is 0.95."""
    return 1 - rng.gamma(1.5, 0.05 / 1.5, shape)


@pytest.mark.parametrize("count", [20, 100])
def test_intervals_cover_the_truth_in_simulation(count):
    rng, weights = np.random.default_rng(0), np.repeat([1.0, 3.0], count // 2)
    means = [interval(dice_like(rng, count), weights) for _ in range(200)]
    shares = [share_interval(rng.random(count) < 0.1, weights) for _ in range(400)]
    seeded = [paired_interval([rng.normal(0, 0.01, (5, 1)) + rng.normal(0, 0.03, count)]) for _ in range(200)]
    for found, truth, least in ((means, 0.95, 0.92), (shares, 0.1, 0.94), (seeded, 0, 0.88)):
        assert np.mean([low <= truth <= high for low, high in found]) > least


@pytest.mark.parametrize(("own", "rest"), [(8, 100), (100, 8), (50, 50)])
def test_a_group_like_the_rest_is_seldom_called_worse_and_a_worse_one_is(own, rest):
    rng = np.random.default_rng(0)
    alike, worse = (
        np.mean([is_worse(dice_like(rng, own) - gap, dice_like(rng, rest), 0.05) for _ in range(1000)])
        for gap in (0, 0.08)
    )
    assert alike < 0.06 and worse > 0.9


def test_thinning_keeps_each_scanner_in_proportion():
    scanners = {f"{name}{it}": name for name, count in (("a", 60), ("b", 20), ("c", 20)) for it in range(count)}
    kept = [it[0] for it in in_proportion(scanners, {"a": 6000, "b": 1000, "c": 100})]
    assert kept.count("a") == 60 and kept.count("b") in (10, 11) and kept.count("c") in (1, 2)
