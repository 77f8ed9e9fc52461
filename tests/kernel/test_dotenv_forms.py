from pathlib import Path

import pytest

from par_host import CompositionError, Host


def value_of(dotenv):
    Path(".env").write_text(dotenv, encoding="utf-8")
    host = Host.from_dict({"agents": {"a": {"model": "x/y", "instructions": "${PAR_TEST_K:-unset}"}}})
    return next(mount for mount in host.mounts if mount.name == "agents").entries["a"].instructions


@pytest.mark.parametrize(
    ("dotenv", "expected"),
    [
        ('$env:PAR_TEST_K="v"', "v"),
        ("SET PAR_TEST_K=v", "v"),
        ("A=1\n\ufeffPAR_TEST_K=v", "v"),
        (r'PAR_TEST_K="C:\new\table"', r"C:\new\table"),
        (r'PAR_TEST_K="C:\\new"', r"C:\new"),
        (r'PAR_TEST_K="a\nb"', "a\nb"),
        ("PAR_TEST_A=1\nPAR_TEST_K=${PAR_TEST_A}/x${PAR_TEST_B}", "1/x${PAR_TEST_B}"),
        ("PAR_TEST_A=1\nPAR_TEST_K='${PAR_TEST_A}'", "${PAR_TEST_A}"),
    ],
)
def test_a_line_as_people_write_it(dotenv, expected):
    assert value_of(dotenv) == expected


@pytest.mark.parametrize("line", ['"PAR_TEST_K=hush"', "PAR_TEST_K=\u201chush\u201d"])
def test_a_line_that_would_be_misread_is_refused_without_being_quoted(line):
    with pytest.raises(CompositionError, match="Line 2") as caught:
        value_of(f"A=1\n{line}")
    assert "hush" not in str(caught.value)
