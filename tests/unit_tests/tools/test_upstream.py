from tests.upstream.compare import judge

PASSED, FAILED = ("passed", ""), ("failed", "why")


def test_any_difference_fails_and_so_does_comparing_nothing(capsys):
    stock = {"a": PASSED, "b": FAILED}
    assert judge(stock, stock | {"b": ("failed", "other words")}) == 0
    assert judge(stock, stock | {"a": FAILED}) == judge(stock, {"a": PASSED}) == 1
    assert judge({"b": FAILED}, {"b": FAILED}) == judge({}, {}) == 1
    assert "nothing was compared" in capsys.readouterr().out
