"""A table of trials reads the same however a spreadsheet saved it, or says what is unclear."""

import zipfile

import pytest

from sky_ext.errors import UsageError
from sky_ext.task import sweep_file

CLEAN = 'LR,LAYERS,NOTE\n0.10,007,"é, ""b""\nc"\n1e-3,," x "\n'
SEMICOLONS = 'LR;LAYERS;NOTE\n0.10;007;"é, ""b""\nc"\n1e-3;;" x "\n'
TRIALS = [{"LR": "0.10", "LAYERS": "007", "NOTE": 'é, "b"\nc'}, {"LR": "1e-3", "NOTE": " x "}]


@pytest.fixture
def table(tmp_path):
    def read(content):
        (file := tmp_path / "t.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return sweep_file.read(file)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        f"sep=;\n{SEMICOLONS}",
        SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
        ',,\n LR , LAYERS,NOTE,,\n0.10 , 007, "é, ""b""\nc",,\n\n1e-3, ," x ",,\n,,,,\n,,,,',
    ],
)
def test_the_values_are_as_typed_and_empty_cells_are_left_out(table, content):
    assert table(content) == TRIALS


def test_lists_with_commas_are_not_taken_for_numbers(table):
    assert table('A,B\n"64,128","0,1"') == [{"A": "64,128", "B": "0,1"}]
    assert table("A;B\n1,2;x\n1,2,3;y")[0] == {"A": "1,2", "B": "x"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("A,B\n,\n", "no trials"),
        ("A,B,A\n1,2,3", "line 1: A is the name of columns 1 and 3"),
        ("learning rate,B\n1,2", "line 1: 'learning rate' is not a variable's name"),
        ("0.1,32\n0.2,64", "line 1: '0.1' is not a variable's name"),
        ('A,B\n"1\n",2\n3', "line 4: The row has only 1 of the 2 cells"),
        ("A,B\n1,2\n0,1,2", "line 3: '2' is in column 3, which has no name"),
        (",A\n0,1", "line 2: '0' is in column 1, which has no name"),
        ("A;B\n1;2\n1,5;2", "line 3: A is '1,5', which may be a number with a decimal comma"),
        ('A,B\n"1,00E-05",2', "line 2: A is '1,00E-05'"),
        ('A,B\n1,"2\n3,4\n', "line 2: A quote is not closed"),
        ("A\nx\né\n".encode("cp1252"), "line 3: .* is not UTF-8"),
        pytest.param("A\n" + "1\n" * 1_000_000, "line 10002: .* 10,000 trials", id="long"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(table, content, words):
    with pytest.raises(UsageError, match=words):
        table(content)


def test_a_workbook_is_recognised_under_any_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.csv", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")

    with pytest.raises(UsageError, match="workbook"):
        sweep_file.read(tmp_path / "t.csv")
