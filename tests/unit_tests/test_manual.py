"""The manual's links lead somewhere, and its lists are true of the source."""

import re

import pytest

from megatron.hotpath.job import catalog
from tests.jobs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PACKAGE = ROOT / "megatron/hotpath"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_patch_has_a_row():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/patches.md").read_text())
    assert {patch.name for patch in catalog.PATCHES} <= set(re.findall(r"[\w-]+", " ".join(rows)))


def test_the_picture_of_the_architecture_has_every_package_and_fits_a_screen():
    picture = re.search(r"(?s)```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text())[1]
    parents = ["", "analysis", "job", "job/patches", "job/monitors"]
    packages = {path.parent.name for each in parents for path in (PACKAGE / each).glob("*/*.py")}
    assert packages <= set(re.findall(r"\w+", picture))
    assert all(any(PACKAGE.rglob(name)) for name in re.findall(r"\w+\.py|\w+(?=/)", picture))
    assert len(picture.splitlines()) <= 24 and max(map(len, picture.splitlines())) <= 100
