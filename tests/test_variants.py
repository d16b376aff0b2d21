"""The sweep's variants and grids: which flags each run gets."""

from pathlib import Path

import pytest
from PIL import Image

import common
from three_dreamers.commands import import_script
from three_dreamers.console import UserError
from three_dreamers.sweep import cli as sweep
from three_dreamers.sweep.variants import expand_variant, get_fields


def plan_runs(*flags, **options):
    """Return the parsed settings of each run of a sweep with one task and seed, by "script variant"."""
    jobs = sweep.plan_jobs(sweep.Options(Path("out"), env_ids=("cheetah_run",), seeds=(1,), **options), list(flags))
    names = [" ".join(job.run_dir.name.split("__")[1:-1]) for job in jobs]
    parsed = [common.parse(import_script(job.command[1]).Args, job.command[2:]) for job in jobs]
    return dict(zip(names, parsed, strict=True))


@pytest.fixture
def photos(tmp_path):
    directory = tmp_path / "my, photos"
    directory.mkdir()
    Image.new("RGB", (8, 8)).save(directory / "0.png")
    return directory


@pytest.mark.parametrize(
    "variant, expected",
    [
        ("default", [[]]),
        ("no-projector size=1m", [["--no-projector", "--size=1m"]]),
        ("distractors=camera colours no-dynamic", [["--distractors", "camera", "colours", "--no-dynamic"]]),
        ("distractors=camera projector", [["--distractors=camera", "--projector"]]),
        ("init-parts=encoder projector no-amp", [["--init-parts", "encoder", "projector", "--no-amp"]]),
        ("init-parts=encoder --projector", [["--init-parts=encoder", "--projector"]]),
        ("backgrounds='a b,c#d'", [["--backgrounds=a b,c#d"]]),
        ("horizon=5,10 no-amp", [["--horizon=5", "--no-amp"], ["--horizon=10", "--no-amp"]]),
        ("obs-key=size,seed", [["--obs-key=size"], ["--obs-key=seed"]]),
        ("ne-scale=-1, 1e-3", [["--ne-scale=-1"], ["--ne-scale=1e-3"]]),
        ("distractors=videos,camera colours", [["--distractors=videos"], ["--distractors", "camera", "colours"]]),
    ],
)
def test_a_variant_expands_to_command_line_arguments(variant, expected):
    assert [sum(flags, []) for flags in expand_variant(variant, get_fields("ne_dreamer"))] == expected


@pytest.mark.parametrize(
    "variant, message",
    [
        ("horizon=5,", "a comma must stand between two values"),
        ("horizon=5,,6", "a comma must stand between two values"),
        ("amp,no-amp", "a comma must stand between two values"),
        ("backgrounds='a", "No closing quotation"),
        (" ".join(f"{name}=1,2,3,4,5,6" for name in ("horizon", "discount", "num-envs", "size")), "limit is 1,000"),
    ],
)
def test_a_malformed_variant_is_rejected(variant, message):
    with pytest.raises(UserError, match=message):
        expand_variant(variant, get_fields("dreamerv3"))


def test_a_variant_sets_a_flag_with_two_values():
    [args] = plan_runs(scripts=("dreamerv3",), variants=("distraction=easy distractors=camera colours",)).values()
    assert (args.distraction, args.distractors) == ("easy", ("camera", "colours"))


def test_a_grid_of_values_has_every_combination_and_the_names_of_the_single_variants():
    runs = plan_runs(scripts=("tasksense",), variants=("tau=0.5,2 horizon=3,4", "tau=2 horizon=4"))
    assert {name: (args.tau, args.horizon) for name, args in runs.items()} == {
        f"tasksense tau={tau}_horizon={horizon}": (tau, horizon) for tau in (0.5, 2) for horizon in (3, 4)
    }


def test_a_baseline_runs_once_without_the_flags_that_only_a_fork_has(capsys):
    variants = ("tau=0.5,2", "tau=3 horizon=4")
    runs = plan_runs("--lattice", "16", "--size", "1m", scripts=("dreamerv3", "tasksense"), variants=variants)
    assert list(runs)[:2] == ["dreamerv3 default", "dreamerv3 horizon=4"]
    assert [(args.tau, args.lattice) for args in list(runs.values())[2:]] == [(0.5, 16), (2, 16), (3, 16)]
    assert {args.size for args in runs.values()} == {"1m"}
    assert capsys.readouterr().err == "dreamerv3 runs without --lattice, --tau, which only other scripts have.\n"


@pytest.mark.parametrize("variant, flags", [("tua=1", []), ("tau=1 latice=16", []), ("default", ["--tua", "1"])])
def test_a_flag_that_no_script_has_is_rejected(variant, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        plan_runs(*flags, scripts=("dreamerv3", "tasksense"), variants=(variant,))
    assert ("latice" if "latice" in variant else "--tua") in capsys.readouterr().err


def test_too_many_runs_are_rejected():
    with pytest.raises(UserError, match="at most 10,000 runs"):
        sweep.plan_jobs(sweep.Options(Path("out"), seeds=tuple(range(10_001))), [])


def test_table_2_runs_clean_and_with_davis():
    backgrounds = {name: args.backgrounds for name, args in plan_runs(grid="tasksense-table2").items()}
    assert backgrounds == {
        "tasksense default": "none",
        "tasksense backgrounds=davis": "davis",
        "dreamerv3 default": "none",
        "dreamerv3 backgrounds=davis": "davis",
    }


@pytest.mark.parametrize("template", [["--backgrounds", "{}"], ["--backgrounds={}", "--distraction", "hard"]])
def test_backgrounds_replace_davis_in_table_2_and_the_clean_half_stays_clean(template, photos):
    runs = plan_runs(*(argument.format(photos) for argument in template), grid="tasksense-table2")
    level = "hard" if "hard" in template else "none"
    assert [(args.backgrounds, args.distraction) for args in runs.values()] == 2 * [
        ("none", "none"),
        (str(photos), level),
    ]
    assert not any("davis" in name for name in runs)


def test_backgrounds_replace_davis_in_figure_3(photos):
    runs = plan_runs("--backgrounds", str(photos), grid="tasksense-figure3")
    assert [args.backgrounds for args in runs.values()] == 4 * [str(photos)]


@pytest.mark.parametrize(
    "grid, flag", [("tasksense-table2", "--backgrounds=none"), ("tasksense-figure3", "--no-inverse-dynamics")]
)
def test_a_flag_that_removes_a_grids_comparison_is_rejected(grid, flag):
    with pytest.raises(UserError, match="make its variants default and .* identical"):
        plan_runs(flag, grid=grid)
