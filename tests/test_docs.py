"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import tomllib

import pytest
from typer.testing import CliRunner

from jaxmiss.cli.main import app
from jaxmiss.study.plan import Plan
from tests.oracles import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    assert all(Plan(tomllib.loads(config)).scenarios for config in blocks(page, "toml"))
    if page.name.startswith("tutorial"):
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files(page):
    text = page.read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for name, test in re.findall(r"`(\w+/[\w/]+\.py)(?:::(\w+))?`", text):
        files = [folder / name for folder in (ROOT, ROOT / "jaxmiss", ROOT / "tests")]
        assert any(file.exists() and test in file.read_text("utf-8") for file in files), (name, test)


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_config_is_valid(config):
    assert Plan(config).record()["config"]["replicates"] >= 100
