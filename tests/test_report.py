"""The report: grouping runs into columns, statistics, labels, escaping and curves."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from pylatexenc.latexencode import get_builtin_uni2latex_dict

import dreamerv3
import drqv2
import tasksense
from helpers import run_main
from report_helpers import (
    get_labels,
    get_returns,
    plot_runs,
    prepend_metrics,
    read_markdown,
    run_report,
    update_config,
    write_eval_record,
    write_history,
    write_run,
)
from three_dreamers.console import UserError
from three_dreamers.report import cli, curves, published, tables
from three_dreamers.report.aggregate import compute_iqm
from three_dreamers.report.columns import load_columns
from three_dreamers.training.source import hash_sources


def test_means_standard_deviations_and_the_window(tmp_path):
    for task, base in (("cheetah_run", 100), ("walker_run", 200), ("hopper_hop", 900)):
        for seed in (1, 2):
            returns = {490_000: 0, 500_000: base + 20 * seed}
            write_run(tmp_path / "deep" / f"{task}{seed}", returns, env_id=task, seed=seed, workers=seed)
    cells = run_report(tmp_path)
    cell = [float(cells["dreamerv3", "cheetah_run"][key]) for key in ("return", "deviation", "seeds")]
    assert cell == pytest.approx([130, 200**0.5, 2])
    assert "sample standard deviation" in read_markdown(tmp_path)
    assert [float(cells["dreamerv3", f"Task {x}"]["return"]) for x in ("mean", "median")] == [430, 230]
    assert float(cells["dreamerv3", "IQM [95% interval]"]["return"]) == (140 + 220 + 240 + 920) / 4
    assert float(run_report(tmp_path, "--window", 10_000)["dreamerv3", "cheetah_run"]["return"]) == 65
    assert "10,000 steps up to environment step 500,000" in read_markdown(tmp_path)
    run_main(cli, tmp_path)
    assert Image.open(tmp_path / "report/curves.png").width > 1000


def test_the_bootstrap_resamples_within_tasks():
    assert compute_iqm([np.zeros(4), np.full(4, 10.0)]) == {"return": 5, "low": 5, "high": 5}
    iqm = compute_iqm(list(np.random.default_rng(0).normal(5, 1, (6, 5))))
    assert 4 < iqm["low"] < iqm["return"] < iqm["high"] < 6


def test_runs_that_differ_are_never_averaged_and_unfinished_ones_are_marked(tmp_path):
    write_run(tmp_path / "a", {500_000: 1}, tasksense)
    write_run(tmp_path / "b", {500_000: 2}, tasksense, seed=2, tau=0.5)
    write_run(tmp_path / "c", {490_000: 4}, tasksense, seed=3)
    write_run(tmp_path / "d", {500_000: 8}, tasksense, seed=4, source="edited = True")
    write_run(tmp_path / "e", {500_000: 16}, tasksense)
    cells = [
        cell for (name, row), cell in run_report(tmp_path).items() if row == "cheetah_run" and "published" not in name
    ]
    assert sorted(float(cell["return"]) for cell in cells) == [1, 2, 8]
    assert all("source=" in cell["column"] for cell in cells)
    assert [cell["return"] for cell in cells if "tau=0.5" in cell["column"]] == ["2.0"]
    text = read_markdown(tmp_path)
    assert "+1 unfinished" in text
    assert "`c` is unfinished" in text
    assert "`e` repeats a seed" in text
    assert float(run_report(tmp_path, "--ignore", "source")["tasksense", "cheetah_run"]["return"]) == 4.5


def test_unfinished_runs_are_plotted_separately_from_the_mean(tmp_path):
    for seed, returns in enumerate([{10: 1, 20: 2, 30: 3}, {10: 3, 20: 4}, {10: 9}, {}]):
        write_run(tmp_path / str(seed), returns, seed=seed, size="1m")
    figure = plot_runs(tmp_path, at=20)
    lines = sorted(figure.axes[0].lines, key=lambda line: line.get_linewidth())
    assert [line.get_xydata().tolist() for line in lines] == [[[10, 9]], [], [[10, 2], [20, 3]]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["DreamerV3"]


@pytest.mark.parametrize(
    "settings, at, expected",
    [
        ({}, 500_000, [666, 885]),
        ({}, 1_000_000, [published.OFFICIAL_MEANS["cheetah_run"][-1], 885]),
        ({"backgrounds": "davis"}, 500_000, [267.3]),
        ({"backgrounds": "synthetic"}, 500_000, []),
        ({"size": "1m"}, 500_000, []),
    ],
)
def test_published_returns_appear_only_where_the_protocol_matches(settings, at, expected, tmp_path):
    write_run(tmp_path / "a", {500_000: 1, 1_000_000: 2}, total_timesteps=1_000_000, **settings)
    cells = run_report(tmp_path, "--at", at).items()
    assert (
        sorted(float(x["return"]) for (name, row), x in cells if "published" in name and "Task" not in row) == expected
    )
    assert ("may count agent steps" in read_markdown(tmp_path)) == bool(expected)


def test_table_2_adds_up_to_the_papers_task_means():
    assert [np.mean(x) for x in published.TABLE_2.values()] == pytest.approx([708.4, 777.3, 490.2, 397.03], abs=0.06)


def test_a_run_from_before_a_setting_existed_keeps_its_published_returns(tmp_path):
    write_run(tmp_path / "run", {500_000: 1}, tasksense)
    config = json.loads((tmp_path / "run/config.json").read_text())
    del config["attention_rate"], config["initial_logit"]
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    assert any("published" in name for name, _ in run_report(tmp_path))


def test_an_offline_run_is_named_and_never_replaces_a_seed(tmp_path):
    for name, value in (("a-offline", 1), ("b", 700)):
        write_run(tmp_path / name, {500_000: value})
    prepend_metrics(tmp_path / "a-offline", {"step": 9, "losses/total": 1})
    assert get_returns(run_report(tmp_path)) == [700]
    assert "`a-offline` trained only its world model" in read_markdown(tmp_path)


def test_an_imported_module_that_changed_makes_two_columns(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / str(seed), {500_000: seed}, seed=seed)
        (tmp_path / f"{seed}/source/ideas").mkdir()
        (tmp_path / f"{seed}/source/ideas/weights.py").write_text(f"WEIGHT = {seed}")
    assert get_returns(run_report(tmp_path)) == [1, 2]


def test_symlinks_count_once_and_unreadable_paths_are_listed(tmp_path):
    write_run(tmp_path / "elsewhere/1", {500_000: 1})
    write_run(tmp_path / "runs/2", {500_000: 3}, seed=2)
    for name, target in {"1": "../elsewhere/1", "again": "2", "loop": ".", "gone": "nowhere"}.items():
        (tmp_path / "runs" / name).symlink_to(target)
    (tmp_path / "runs/bare").mkdir()
    (tmp_path / "runs/bare/metrics.jsonl").write_text("")
    assert get_returns(run_report(tmp_path / "runs")) == [2]
    notes = read_markdown(tmp_path / "runs").split("Excluded:")[1].strip().splitlines()
    assert notes == ["- `gone` is a broken symlink.", "- `bare` is not a readable run."]


def test_a_change_of_precision_counts_only_if_it_came_before_the_step_that_is_read(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / str(seed), {10: seed, 500_000: seed}, seed=seed)
    write_history(tmp_path / "1", {})
    write_history(tmp_path / "2", {}, {"step": 20, "precision": "float32"})
    assert ("dreamerv3 precision=bfloat16+float32", "cheetah_run") in run_report(tmp_path)
    assert get_returns(run_report(tmp_path, "--at", 10)) == [1.5]
    with pytest.raises(UserError, match="precison"):
        run_report(tmp_path, "--ignore", "precison")


def test_backgrounds_are_distinguished_by_contents_not_by_path(tmp_path):
    for seed, (path, digest) in enumerate([("/a/sky", "1111111"), ("/b/moved", "1111111"), ("/a/sky", "2222222")]):
        write_run(tmp_path / str(seed), {500_000: 10 * seed}, seed=seed, backgrounds=path)
        write_history(tmp_path / str(seed), {"data": {"backgrounds": digest}})
    cells = run_report(tmp_path)
    assert get_returns(cells) == [5, 20]
    assert ("dreamerv3 backgrounds=sky#111111", "cheetah_run") in cells


def test_names_stay_text(tmp_path):
    task = "=1+1|<b>[a](b)\n_c_"
    write_run(tmp_path / "a", {500_000: 1}, env_id=task)
    write_run(tmp_path / "`x`\n# y", {1: 1}, env_id=task, seed=2)
    assert ("dreamerv3", "'=1+1|<b>[a](b)\\n_c_") in run_report(tmp_path)
    text = read_markdown(tmp_path)
    assert r"| =1+1\|\<b\>\[a\](b)\\n_c\_ |" in text
    assert r"- `` `x`\n# y `` is unfinished" in text


def test_a_window_averages_the_same_evaluations_for_every_run(tmp_path):
    write_run(tmp_path / "extended", {499_000: 100, 500_000: 2})
    write_run(tmp_path / "straight", {500_000: 4}, seed=2)
    assert get_returns(run_report(tmp_path, "--window", 5000)) == [3]


def test_each_task_may_have_its_own_code_but_only_one_version_in_a_cell(tmp_path):
    for seed, (task, code) in enumerate([("gym/a:A", "aaa"), ("gym/b:B", "bbb"), ("gym/b:B", "ccc")]):
        assert seed != 2 or {name for name, _ in run_report(tmp_path)} == {"dreamerv3"}
        write_run(tmp_path / str(seed), {500_000: 1}, seed=seed, env_id=task)
        write_history(tmp_path / str(seed), {"code": "same", "env_code": code})
    assert [name for name, row in run_report(tmp_path) if row == "gym/b:B"] == [
        f"dreamerv3 env_source={x * 3}" for x in "bc"
    ]


def test_labels_are_short_contain_no_path_and_can_be_renamed(tmp_path):
    write_run(tmp_path / "a", {500_000: 1})
    write_run(tmp_path / "b", {500_000: 2}, tasksense, backgrounds="/home/me/data/skies", inverse_dynamics=False)
    write_run(tmp_path / "c", {500_000: 3}, tasksense, backgrounds="davis:val", tau=0.5)
    for name in "de":
        write_run(tmp_path / name, {500_000: 4}, backgrounds=f"/{name}/same")
    first, second, third, *rest = get_labels(run_report(tmp_path))
    assert [first, *rest] == ["DreamerV3", "TaskSense, skies, no inverse dynamics", "TaskSense, DAVIS val, tau 0.5"]
    assert second != third
    assert second.startswith("DreamerV3, same #")
    assert "/" not in second + third
    assert get_labels(run_report(tmp_path, "--rename", "DreamerV3 = a=b", f"{rest[1]}=Ours"))[::4] == ["a=b", "Ours"]
    for rename, message in (("Dreamer=x", "the labels are"), ("DreamerV3=", "LABEL=NEW"), (f"{first}={third}", "same")):
        with pytest.raises(UserError, match=message):
            run_report(tmp_path, "--rename", rename)


def test_labels_always_name_focus_and_the_test_condition(tmp_path):
    write_run(tmp_path / "a", {500_000: 1})
    level = {"backgrounds": "davis", "distraction": "hard", "dynamic": False}
    write_run(tmp_path / "b", {500_000: 2}, tasksense, focus=True, **tasksense.FOCUS_DEFAULTS, **level)
    write_eval_record(tmp_path / "b", "no videos", [3], backgrounds="none", distraction="easy")
    assert get_labels(run_report(tmp_path, "--score", "training", "eval-only")) == [
        "DreamerV3",
        "TaskSense, DAVIS hard static, focus",
        "TaskSense, DAVIS hard static, focus, tested on easy camera+colours",
    ]
    renamed = {cell["label"] for cell in run_report(tmp_path, "--rename", "DreamerV3=Ours").values()}
    assert {"Ours", "DreamerV3, published (official scores)"} <= renamed


def test_the_laptop_preset_is_named_on_every_task(tmp_path):
    write_run(tmp_path / "paper", {500_000: 1})
    for task in ("walker_stand", "cartpole_balance"):
        preset = dreamerv3.Args(task, preset="laptop").preset_defaults()
        write_run(tmp_path / task, {preset["total_timesteps"]: 1}, env_id=task, **preset)
    assert sorted(get_labels(run_report(tmp_path)))[:2] == ["DreamerV3, laptop", "DreamerV3, laptop for cartpole"]


def test_a_method_keeps_its_color_across_panels_backgrounds_and_reports(tmp_path):
    def get_colors():
        return [[line.get_color() for line in axes.lines] for axes in plot_runs(tmp_path).axes]

    write_run(tmp_path / "a", {500_000: 1}, tasksense, env_id="walker_run", size="1m")
    [[alone]] = get_colors()
    for name, script, settings in [
        ("b", dreamerv3, {}),
        ("c", tasksense, {"backgrounds": "davis"}),
        ("d", tasksense, {}),
    ]:
        write_run(tmp_path / name, {500_000: 1}, script, size="1m", **settings)
    write_run(tmp_path / "e", {500_000: 1}, tasksense, size="1m", tau=0.5)
    (dreamer, clean, variant, distracted), [walker] = get_colors()
    assert alone == clean == distracted == walker
    assert len({dreamer, clean, variant}) == 3
    assert [line.get_linestyle() for line in plot_runs(tmp_path).axes[0].lines] == ["-", "-", "-", "--"]


@pytest.mark.parametrize("script", [dreamerv3, tasksense])
@pytest.mark.parametrize("other", [{}, {"size": "1m"}, {"backgrounds": "davis"}, {"distraction": "easy"}])
def test_the_official_curve_is_plotted_behind_runs_with_its_protocol(script, other, tmp_path):
    tasks = list(published.OFFICIAL_MEANS) if script is dreamerv3 and not other else ["walker_walk"]
    for task in tasks:
        write_run(tmp_path / task, {10_000: 1, 60_000: 2}, script, env_id=task, total_timesteps=500_000, **other)
    official = [
        line.get_xydata().tolist() for axes in plot_runs(tmp_path).axes for line in axes.lines if not line.zorder
    ]
    assert len(official) == (0 if other else len(tasks))
    assert len(published.OFFICIAL_MEANS) == 20
    assert other or official[-1] == [[20_000, 189], [50_000, 439], [100_000, 639]]


def test_held_out_scores_get_their_own_columns(tmp_path):
    write_run(tmp_path / "a", {500_000: 1}, eval_backgrounds="davis:val")
    write_run(tmp_path / "b", {500_000: 3}, seed=2)
    prepend_metrics(tmp_path / "a", {"step": 500_000, "eval_backgrounds/return": 10})
    write_eval_record(tmp_path / "a", "repeated within the longer one", [100])
    write_eval_record(tmp_path / "a", "longer", [100, 200])
    write_eval_record(tmp_path / "a", "another seed", [600], seed=2)
    write_eval_record(tmp_path / "a", "earlier", [0], step=400_000)
    write_eval_record(tmp_path / "b", "same condition", [500])
    write_eval_record(tmp_path / "b", "level", [7], distraction="hard", dynamic=False)
    assert get_returns(run_report(tmp_path)) == [2]
    assert get_returns(run_report(tmp_path, "--score", "training", "eval-backgrounds")) == [2, 10]
    assert "`b` has no eval-backgrounds score" in read_markdown(tmp_path)
    cells = run_report(tmp_path, "--score", "eval-only")
    assert get_returns(cells) == [7, 400]
    assert not any("published" in name for name, _ in cells)
    assert get_labels(cells) == ["DreamerV3, tested on DAVIS val", "DreamerV3, tested on DAVIS val hard static"]


SPECIAL_CHARACTERS = '[a]_b & 100% #1 $x^2$ {~} \\input{no} <|> é λ 日 -- "q" `t` *'


def test_latex_is_plain_text_and_the_pdf_is_vector(tmp_path):
    write_run(tmp_path / "a", {500_000: 1}, env_id=SPECIAL_CHARACTERS)
    run_main(cli, tmp_path, "--rename", "DreamerV3=_" + SPECIAL_CHARACTERS.replace("日", ""))
    text = (tmp_path / "report/table.tex").read_text()
    assert r"{[}a]\_b \& 100\% \#1 \$x{\textasciicircum}2\$" in text
    assert r"\input" not in text
    assert tables.escape_latex("é λ 日 Ж ± --") == r"\'e \ensuremath{\lambda} (U+65E5) (U+0416) \ensuremath{\pm} -{}-"
    pdf = (tmp_path / "report/curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Subtype /Image" not in pdf
    assert b"/Type3" not in pdf
    assert plot_runs(tmp_path).axes[0].get_title() == SPECIAL_CHARACTERS


def test_a_label_that_starts_with_an_underscore_appears_in_the_legend(tmp_path):
    write_run(tmp_path / "a", {500_000: 1}, size="1m")
    columns, _ = load_columns(tmp_path, None)
    columns[0].label = "_ours"
    assert [text.get_text() for text in curves.plot_curves(columns, ["cheetah_run"]).legends[0].texts] == ["_ours"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_compiles_the_table_and_every_character_that_pylatexenc_knows(tmp_path):
    write_run(tmp_path / "a", {500_000: 1}, env_id=SPECIAL_CHARACTERS)
    run_report(tmp_path, "--rename", "DreamerV3=a, [b], *c")
    characters = "\n\n".join(tables.escape_latex(f"x{chr(code)}x") for code in get_builtin_uni2latex_dict())
    (tmp_path / "report/characters.tex").write_text(characters)
    preamble = r"\documentclass{article}\usepackage{amsmath,amssymb,booktabs,graphicx}"
    document = preamble + r"\begin{document}\input{table}\input{characters}\end{document}"
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "-halt-on-error", document]
    result = subprocess.run(command, cwd=tmp_path / "report", capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-500:]


def test_a_method_keeps_its_color_at_any_step_count_and_lines_stay_distinct(tmp_path):
    for steps in (100, 200):
        write_run(tmp_path / str(steps), {steps: 1}, total_timesteps=steps)
    one, two = curves.assign_line_styles(load_columns(tmp_path, None)[0])
    assert one["color"] == two["color"] == curves.COLORS[0]
    assert one != two


@pytest.mark.parametrize(
    "cell, expected",
    [
        ({"return": 0.948, "deviation": 0.065}, "0.948 ± 0.065"),
        ({"return": 568.24, "deviation": 154.01}, "568.2 ± 154.0"),
        ({"return": -5.123, "deviation": 0.0}, "-5.12 ± 0.00"),
        ({"return": 999.96, "deviation": 0.02}, "999.96 ± 0.02"),
        ({"return": 1e-17, "deviation": 2.0}, "0.00 ± 2.00"),
        ({"return": 0.3, "deviation": 1e-17}, "0.300 ± 0.000"),
        ({"return": 1.234e-9, "deviation": 5e-10}, "1.23e-09 ± 5e-10"),
        ({"return": 0.0123, "low": 0.0101, "high": 0.0145}, "0.0123 [0.0101, 0.0145]"),
        ({"return": 0.0}, "0.0"),
    ],
)
def test_digits_suit_the_scale(cell, expected):
    assert tables.format_cell(cell) == expected


def test_each_cell_has_its_own_digits_and_published_returns_keep_theirs(tmp_path):
    write_run(tmp_path / "a", {500_000: 0.9484}, env_id="hopper_hop", backgrounds="davis")
    write_run(tmp_path / "b", {500_000: 123.45678}, backgrounds="davis")
    run_report(tmp_path)
    assert "| cheetah_run | 123.5 (1) | 267.3 |\n| hopper_hop | 0.948 (1) | 0.7 |" in read_markdown(tmp_path)
    assert r"hopper\_hop & 0.948 (1) & 0.7" in (tmp_path / "report/table.tex").read_text()


def test_latex_has_the_symbols_of_a_label():
    expected = r"Ours{\textdagger} (\ensuremath{\Delta}t \ensuremath{\leq} 2)"
    assert tables.escape_latex("Ours† (Δt ≤ 2)") == expected


def test_a_score_from_before_the_first_update_is_flagged(tmp_path):
    for seed, updates in ((1, 0), (2, 7)):
        write_run(tmp_path / str(seed), {10: 1, 500_000: 100 * seed}, seed=seed)
        prepend_metrics(tmp_path / str(seed), {"step": 500_000, "charts/updates": updates})
        prepend_metrics(tmp_path / str(seed), {"step": 10, "charts/updates": 0})
    assert run_report(tmp_path)["dreamerv3", "cheetah_run"]["untrained"] == "1"
    assert "150.0 ± 70.7 (2, 1 untrained)" in read_markdown(tmp_path)
    assert "1 untrained" in (tmp_path / "report/table.tex").read_text()
    assert read_markdown(tmp_path).endswith(f"Untrained:\n\n- `1` {cli.UNTRAINED_NOTE}\n")
    assert run_report(tmp_path, "--at", 10)["dreamerv3", "cheetah_run"]["untrained"] == "2"


def test_an_offline_run_is_recognized_by_its_recording_and_not_by_its_losses(tmp_path):
    for seed, data in ((1, {"recording": "abc"}), (2, {})):
        write_run(tmp_path / str(seed), {500_000: seed}, seed=seed)
        write_history(tmp_path / str(seed), {"data": data})
    prepend_metrics(tmp_path / "2", {"step": 9, "losses/total": 1})  # an agent with other losses, such as DrQ-v2
    assert get_returns(run_report(tmp_path)) == [2]
    assert "`1` trained only its world model" in read_markdown(tmp_path)


def test_operational_flags_do_not_split_a_column(tmp_path):
    for seed in (1, 2, 3):
        write_run(tmp_path / str(seed), {500_000: seed}, seed=seed)
        update_config(tmp_path / str(seed), plot_every=seed)
    assert get_returns(run_report(tmp_path)) == [1, 2, 3]
    for seed in (2, 3):  # the first run is from before the script marked the flag
        update_config(tmp_path / str(seed), operational=["plot_every"])
    assert get_returns(run_report(tmp_path)) == [2]


def test_an_eval_only_score_is_credited_to_the_code_and_flags_that_made_it(tmp_path):
    for seed in (1, 2):
        run_dir = tmp_path / str(seed)
        write_run(run_dir, {}, seed=seed)
        write_history(run_dir, {"code": "aaaaaa"}, {"step": 500_000, "code": "bbbbbb"})
        write_eval_record(run_dir, "same", [seed], metadata={"code": "aaaaaa", "source": "source"})
        write_eval_record(run_dir, "older", [seed + 2], seed=2)
        write_eval_record(run_dir, "edited", [10 * seed] * 2, metadata={"code": "bbbbbb"})
        write_eval_record(run_dir, "task", [20], metadata={"code": "aaaaaa", "source": "eval/source-cccccc"})
        write_eval_record(run_dir, "flag", [30], metadata={"operational": {"samples": 8}})
        write_eval_record(run_dir, "mode", [40], eval_deterministic=True)
    for flags in ([], ["--ignore", "source"]):
        cells = run_report(tmp_path, "--score", "eval-only", *flags)
        assert {cell["label"]: float(cell["return"]) for (_, row), cell in cells.items() if row == "cheetah_run"} == {
            "DreamerV3, tested on DAVIS val": 2.5,
            "DreamerV3, tested on DAVIS val with code bbbbbb": 15,
            "DreamerV3, tested on DAVIS val with code cccccc": 20,
            "DreamerV3, tested on DAVIS val samples=8": 30,
            "DreamerV3, tested on DAVIS val deterministic": 40,
        }


CODE = "class Args:\n    scale: float = 1.0\n\n\ndef get_name():\n    return 'a # b'\n\n\nclass Agent:\n    pass\n"


@pytest.mark.parametrize(
    "old, new, is_same",
    [
        ("= 1.0", "= 1.0  # a comment", True),
        ("= 1.0", '= 1.0\n    """the help text"""', True),
        ("class Args", '"""A module docstring."""\nclass Args', True),
        ("name():", 'name():\n    """A docstring."""', True),
        ("pass", '"""A docstring instead of pass."""', True),
        ("'a # b'", '(\n"a # b"\n)', True),
        ("\n", "\r\n", True),
        ("1.0", "1", False),
        ("1.0", "0.0", False),
        (" = 1.0", "", False),
        ("a # b", "a # c", False),
        ("class Agent:\n    pass", "    class Agent:\n        pass", False),
        ("pass", "not valid Python", False),
    ],
)
def test_only_a_change_of_the_syntax_tree_changes_the_code_digest(old, new, is_same):
    digests = {hash_sources({"fork.py": code.encode()}) for code in (CODE, CODE.replace(old, new))}
    assert (len(digests) == 1) == is_same


def test_the_code_digest_distinguishes_falsy_constants():
    constants = ["0", "0.0", "False", "None", "''", "()", "[]"]
    assert len({hash_sources({"fork.py": f"x = {constant}".encode()}) for constant in constants}) == len(constants)


def test_a_comment_keeps_one_column_and_stored_digests_group_as_they_are(tmp_path):
    for seed, source in enumerate([CODE, CODE + "# a comment"]):
        write_run(tmp_path / str(seed), {500_000: seed}, seed=seed, source=source)
    assert get_returns(run_report(tmp_path)) == [0.5]
    for seed in (0, 1):
        write_history(tmp_path / str(seed), {"code": f"stored{seed}"[::-1]})
    assert get_returns(run_report(tmp_path)) == [0, 1]


def test_drqv2_is_titled_and_its_own_defaults_stay_out_of_its_label(tmp_path):
    write_run(tmp_path / "a", {1_000_000: 1}, total_timesteps=1_000_000)
    write_run(tmp_path / "b", {1_000_000: 2}, drqv2)
    assert get_labels(run_report(tmp_path)) == ["DreamerV3", "DrQ-v2"]
