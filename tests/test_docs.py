"""The code examples, names and links in the documentation."""

import dataclasses
import functools
import operator
import re
import shlex
import types

import pytest

import common
import dreamerv3
import ne_dreamer
import tasksense
from env_helpers import get_inner_env
from helpers import ROOT, make_random_batch, make_toy_flags, read_metrics, run_main, run_python

NAMES_THAT_ARE_NOT_ATTRIBUTES = {"repval", "weights"}  # in forking.md: a loss term and a parameter


def has_attribute(owner, dotted_name):
    try:
        operator.attrgetter(dotted_name)(owner)
    except AttributeError:
        return False
    return True


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["forking.md", "../README.md"])
def test_the_documented_variant_trains(page, tmp_path):
    source = (ROOT / "dreamerv3.py").read_text()
    for hunk in read_code_blocks(page, "diff")[0].split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        assert source.count(before) == 1
        source = source.replace(before, "".join(line[1:] for line in lines))
    (tmp_path / "slow_dreamer.py").write_text(source)
    command = read_code_blocks(page, "sh")[0] if page == "forking.md" else "python slow_dreamer.py --preset debug"
    flags = ["--total-timesteps", 2500, "--action-repeat", 25, "--workers", 1]
    result = run_python(*shlex.split(command)[1:], *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert any(row.get("losses/slow", 0) > 0 for row in read_metrics(next(tmp_path.glob("runs/*__slow_dreamer__*"))))


@pytest.mark.slow
def test_the_documented_environment_trains(tmp_path):
    (tmp_path / "dot_world.py").write_text(read_code_blocks("forking.md", "python")[0])
    _, script, *flags = shlex.split(read_code_blocks("forking.md", "sh")[1])
    result = run_python(ROOT / script, *flags, "--total-timesteps", 200, "--workers", 1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert 0 < read_metrics(next(tmp_path.glob("runs/*")))[-1]["eval/return"] <= 50


@pytest.mark.slow
def test_the_documented_policy_example_runs(tmp_path):
    run_main(tasksense, *make_toy_flags(tmp_path / "runs/mine", "--total-timesteps", 40, "--workers", 1))
    code = read_code_blocks("running.md", "python")[0]
    (tmp_path / "act.py").write_text(code + "print(policy.runner.call_count, bool(policy.state.any()))")
    result = run_python("act.py", cwd=tmp_path)
    assert len(code.splitlines()) == 5, result.stderr
    assert result.stdout == "500 True\n", result.stderr


@pytest.mark.parametrize("script", [dreamerv3, tasksense, ne_dreamer])
def test_the_names_in_each_equation_table_exist(script):
    table = (ROOT / f"docs/{script.__name__}.md").read_text().split("\n## ")[1]
    names = re.findall(r"`([\w.]+)`", table)
    agent = script.Agent(script.Args(size="1m"), common.Actions(2, False))
    scope = vars(common) | vars(script) | {"Agent": agent, script.__name__: script}
    assert len(names) > 7
    for first, *rest in (name.split(".") for name in names if not name.endswith(".py")):
        assert functools.reduce(getattr, rest, scope[first]) is not None


def test_the_names_in_the_forking_guide_exist(tmp_path):
    text = re.sub(r"```.*?```", "", (ROOT / "docs/forking.md").read_text(), flags=re.DOTALL)
    code_spans = re.findall(r"`([^`]+)`", text)
    names = {match[1] for span in code_spans if (match := re.fullmatch(r"@?([A-Za-z_][\w.]*)([(\[].*)?", span))}
    names = {name for name in names if not name.endswith(".py")} - NAMES_THAT_ARE_NOT_ATTRIBUTES
    assert {"Agent.terms", "common.follow", "self.rates", "run.log.add", "physics"} <= names

    flags = make_toy_flags(tmp_path, "--env-id", "cartpole_balance")
    with common.Run(common.parse(dreamerv3.Args, flags), dreamerv3.Agent) as run:
        obs = run.observe()
        scope = dict(common=common, Args=run.args, Agent=run.agent, self=run.agent, run=run, obs=obs)
        scope["batch"] = make_random_batch(run.agent)
        owners = [types.SimpleNamespace(**scope), common, dreamerv3, run, run.agent, get_inner_env(run.envs), obs]
        assert not {name for name in names if not any(has_attribute(owner, name) for owner in owners)}

    fields = {field.name for script in (dreamerv3, tasksense) for field in dataclasses.fields(script.Args)}
    flags = {flag for span in code_spans for flag in re.findall(r"--(?:no-)?([\w-]+)", span)}
    assert {flag.replace("-", "_") for flag in flags} <= fields


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
