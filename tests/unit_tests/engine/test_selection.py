import pytest

from megatron.hotpath.base import settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Patch, selection

PATCHES = [
    Patch("vital", "", (), essential=True),
    Patch("base", "", ()),
    Patch("ranges", "", (), requires=("base",), asked_by=("--nvtx-ranges",)),
    Patch("audit", "", (), requires=("base",), asked_by=("--hotpath-audit-steps",)),
    Patch("extra", "", (), opt_in=True),
    Patch("good", "", (), requires=("base",), opt_in=True, recommended=True),
]


def off(line):
    return set(selection.disabled(PATCHES, settings.parse(line.split(), {})[0]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"extra", "good"}),
        ("--hotpath-enable extra --hotpath-disable audit", {"audit", "good"}),
        ("--hotpath-disable all --nvtx-ranges", {"base", "ranges", "audit", "extra", "good"}),
        ("--hotpath-disable all --hotpath-audit-steps 2", {"ranges", "extra", "good"}),
        ("--hotpath-enable recommended", {"extra"}),
        ("--hotpath-enable recommended,extra --hotpath-disable good", {"good"}),
        ("--hotpath-enable recommended --hotpath-disable all", {"ranges", "audit", "extra"}),
    ],
)
def test_what_is_off(line, expected):
    assert off(line) == expected


@pytest.mark.parametrize(
    "line", ["--hotpath-disable bsae", "--hotpath-enable all", "--hotpath-disable vital"]
)
def test_a_bad_name_is_refused(line):
    with pytest.raises(UsageError, match=line.split()[1]):
        off(line)
