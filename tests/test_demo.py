"""`python -m jaxlr.demo`: its reports, its figure and its reading of data files."""

import sys

import pytest
from matplotlib.image import imread

import jaxlr
from jaxlr import demo
from tests.data import make_well_conditioned_data


def test_generated_data_give_three_reports_and_a_figure(tmp_path, capsys):
    demo.main(["--output", str(tmp_path / "ring.png")])
    assert capsys.readouterr().out.count("norm of theta") == 3
    assert imread(tmp_path / "ring.png").std() > 0.05


def test_exercise_files_give_the_published_values(shared_data, tmp_path, capsys):
    files = [str(shared_data / f"ex5/ex5Log{part}.dat") for part in "xy"]
    demo.main([*files, "--output", str(tmp_path / "ex5.png")])
    output = capsys.readouterr().out
    for expected in ("7172.6946", "4.24000928", "0.93841846", "105 of 117"):
        assert expected in output


def test_missing_matplotlib_names_the_plot_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    demo.main([])
    assert "jaxlr[plot]" in capsys.readouterr().out
    with pytest.raises(ImportError, match=r"jaxlr\[plot\]"):
        jaxlr.plot.convergence(jaxlr.fit(*make_well_conditioned_data()))


@pytest.mark.parametrize(
    ("text", "message"),
    [("u,v\n1,2\n", "no header"), ("1,5;2,5\n", "only numbers"), ("", "2 on each line")],
)
def test_malformed_file_exits_with_the_required_format(tmp_path, capsys, text, message):
    (tmp_path / "x.dat").write_text(text)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "x.dat")] * 2)
    assert message in capsys.readouterr().err


def read_texts(directory, x_text, y_text):
    (directory / "x.dat").write_text(x_text)
    (directory / "y.dat").write_text(y_text)
    return demo.read_dataset(directory / "x.dat", directory / "y.dat")


@pytest.mark.parametrize("line", ["#N/A,#N/A", "#DIV/0!,1", ",", "1,,2", "1,2 # 3", "nan,1", "1"])
def test_invalid_line_is_reported_with_its_number(tmp_path, line):
    with pytest.raises(ValueError, match=r"x\.dat, line 2"):
        read_texts(tmp_path, f"1,2\n{line}\n3,4\n", "0\n1\n")


@pytest.mark.parametrize("x_text", ["1,2\n3,4\n\n", "1,2\n3,4\n5,6\n", "1,2\n3,4\n\n5,6\n"])
def test_blank_line_that_could_be_a_missing_label_is_reported(tmp_path, x_text):
    y_text = "0\n\n1\n" + "1\n" * x_text.count("\n\n")
    with pytest.raises(ValueError, match="Line 2 has data in only one"):
        read_texts(tmp_path, x_text, y_text)


@pytest.mark.parametrize("y_text", ["0\n1", "0\n\n1\n\n"])
def test_unambiguous_blank_lines_are_skipped(tmp_path, y_text):
    X, y = read_texts(tmp_path, "1, 2,\r\n\r\n3\t4e0\r\n", y_text)
    assert (X.tolist(), y.tolist()) == ([[1, 2], [3, 4]], [0, 1])
