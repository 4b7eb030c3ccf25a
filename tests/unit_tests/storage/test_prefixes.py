import pytest

from megatron.hotpath.commands import main


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_dataset_is_not_generated_beside_a_folder_or_hidden_in_it(tmp_path, capsys, ending):
    folder = tmp_path / "scratch"
    folder.mkdir()
    assert main(["storage", "--data-path", f"{folder}{ending}", "--generate", "1MB"]) == 2
    assert f"such as {folder}/random" in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [folder]


def test_a_folder_is_answered_with_a_dataset_in_it(tmp_path, capsys):
    (tmp_path / "corpus.idx").touch()
    sizes = ["--seq-length", "8", "--micro-batch-size", "1", "--compute-ms", "1"]
    assert main(["storage", "--data-path", str(tmp_path), *sizes]) == 2
    assert capsys.readouterr().err.endswith(f"such as {tmp_path}/corpus\n")
