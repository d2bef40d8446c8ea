"""Files as people save them give the clean file's table, or a message that names the cause."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hospitals import patients

from fedcore.errors import BadData
from fedcore.tables import Column, Reading, delimited, grid, source
from fedcore.tables.reading import from_frame, read_table
from fedcore.tables.writing import write_csv

CLEAN = patients(60)
TEXT = CLEAN.to_csv(index=False)


def saved(text=TEXT, encoding="utf-8"):
    return lambda path: path.write_bytes(text.encode(encoding))


def csv(frame=CLEAN, **options):
    return lambda path: frame.to_csv(path, index=False, **options)


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"column": CLEAN.columns, "meaning": "see the protocol"}).to_excel(
            book, sheet_name="Key"
        )
        CLEAN.to_excel(book, sheet_name="Patients", index=False, startrow=3, startcol=1)
        book.sheets["Patients"]["A1"] = "Study export"


WAYS = {
    "plain.csv": saved(),
    "tabs.tsv": csv(sep="\t"),
    "pipes.txt": csv(sep="|"),
    "german.csv": csv(sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"),
    "quoted-commas.csv": csv(decimal=",", quoting=1),
    "thousands.csv": csv(CLEAN.assign(marker=CLEAN.marker.map("{:,.2f}".format))),
    "money.csv": csv(CLEAN.assign(marker=CLEAN.marker.map(lambda x: f"{x:_} €".replace("_", "\xa0")))),
    "bom.csv": saved(encoding="utf-8-sig"),
    "unicode.txt": csv(sep="\t", encoding="utf-16"),
    "crlf.csv": saved(TEXT.replace("\n", "\r\n")),
    "old-mac.csv": saved(TEXT.replace("\n", "\r")),
    "title.csv": saved("Patients, ward 3, exported\nBy: J,,,,,,,,\n\n" + TEXT),
    "units.csv": saved(TEXT.replace("\n", "\n,years,10^9/l,kg,,,,,\n", 1)),
    "sep.csv": saved("sep=;\n" + CLEAN.to_csv(index=False, sep=";")),
    "empty-rows.csv": saved(TEXT.replace("\n", "\n\n,,,,,,,,\n", 5) + ",,,,,,,,\n" * 50),
    "footer.csv": saved(TEXT + "Total,1,2,3,,,,,\n\nSource: the ward,,,,,,,,\n(60 rows)\n"),
    "header-again.csv": saved(CLEAN[:9].to_csv(index=False) + CLEAN[9:].to_csv(index=False)),
    "trailing.csv": saved(TEXT.replace("\n", ",\n").replace(",\n", "\n", 1)),
    "shuffled.csv": csv(CLEAN[CLEAN.columns[::-1]].rename(columns=lambda name: f" {name.upper()} ")),
    "case.csv": csv(
        CLEAN.assign(smoker=[s.upper() + " " if i % 3 else s for i, s in enumerate(CLEAN.smoker)])
    ),
    "question.csv": csv(na_rep="?"),
    "na.csv": csv(na_rep="NA"),
    "american.csv": csv(date_format="%m/%d/%y %I:%M %p"),
    "british.csv": csv(date_format="%d/%m/%Y"),
    "words.csv": csv(date_format="%B %d, %Y"),
    "iso.csv": csv(date_format="%Y-%m-%dT10:20:30Z"),
    **{f"packed.csv.{suffix}": csv() for suffix in ("gz", "bz2", "xz", "zip")},
    "book.xlsx": workbook,
    "columns.parquet": CLEAN.astype({"smoker": "category"}).to_parquet,
}


def assert_is_clean(table):
    assert len(table) == len(CLEAN)
    assert len(table.columns) == len(CLEAN.columns)
    for name in ("age", "marker", "weight"):
        np.testing.assert_allclose(table[name].numbers(), CLEAN[name], rtol=1e-6)
    days = (CLEAN.admitted - pd.Timestamp("1970-01-01")).dt.days
    np.testing.assert_array_equal(table["admitted"].numbers("date"), days)
    for name in ("smoker", "city", "diagnosis"):
        levels = table[name].levels()
        assert [levels.keys[code] for code in levels.codes] == CLEAN[name].str.lower().tolist()


@pytest.mark.parametrize("name", WAYS)
def test_a_file_gives_the_clean_table(tmp_path, name):
    WAYS[name](tmp_path / name)
    assert_is_clean(read_table(tmp_path / name, Reading(expected=["diagnosis"])))


@pytest.mark.parametrize("name", ["plain.csv", "german.csv", "question.csv"])
def test_a_file_of_many_blocks_gives_the_same(tmp_path, monkeypatch, name):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(grid, "LARGE_CELLS", 0)
    WAYS[name](tmp_path / name)
    assert_is_clean(read_table(tmp_path / name, Reading()))


def test_a_windows_dash_late_in_a_large_file_decides_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 256)
    (tmp_path / "f.csv").write_bytes(b"x,label\n" + b"1,benign\n" * 100 + b"2,web \x96 attack\n")
    assert read_table(tmp_path / "f.csv", Reading())["label"].levels().keys[1] == "web \N{EN DASH} attack"


@pytest.mark.parametrize("frame", [CLEAN, CLEAN.astype(object), CLEAN.convert_dtypes(), CLEAN.astype(str)])
def test_a_frame_gives_the_clean_table(frame):
    assert_is_clean(from_frame(frame))


NUMBERS = "".join(f"{n}.5,a\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,y\n", "no rows"),
        (b"1,2\n3,4\n", "header row"),
        (b"x;y\n1,234;a\n2,345;b\n", "decimals or thousands"),
        (b"x,y\n01/02/2024,a\n03/04/2024,b\n", "day or the month"),
        (f"x,y\n{NUMBERS}<0.5,a\n".encode(), "'<0.5' in row 31"),
        (b"x,y,z\n1,2,3\n1,2\n1,2,3\n", "row of 2 cells"),
        (b'x,y,z\n1,2,"a\n3,4,b\n5,6,c\n', "never closed"),
        (b"x,X\n1,2\n", "two different columns"),
        (b"y,z\n1,a\n", "no column 'x'"),
        (bytes(range(256)) * 20, "is not"),
        (
            ",".join(f"c{n}" for n in range(30_000)).encode() + b"\n" + b"1," * 29_999 + b"1",
            "limit is 25,000",
        ),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_names_the_cause(tmp_path, content, message):
    (tmp_path / "f.csv").write_bytes(content)
    with pytest.raises(BadData, match=message):
        column = read_table(tmp_path / "f.csv", Reading())["x"]
        column.numbers(column.kind)


@pytest.mark.parametrize("name", ["f.csv.gz", "f.csv.zip", "f.xlsx", "f.parquet"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    {".xlsx": CLEAN.to_excel, ".parquet": CLEAN.to_parquet}.get(path.suffix, CLEAN.to_csv)(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(BadData, match=name):
        read_table(path, Reading())


def test_a_choice_between_sheets_files_or_encodings_is_the_users(tmp_path):
    with pd.ExcelWriter(tmp_path / "f.xlsx") as book:
        CLEAN[:5].to_excel(book, sheet_name="2023", index=False)
        CLEAN.to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(BadData, match="sheets 2023, 2024"):
        read_table(tmp_path / "f.xlsx", Reading(expected=["diagnosis"]))
    assert_is_clean(read_table(tmp_path / "f.xlsx", Reading(sheet="2024")))
    with zipfile.ZipFile(tmp_path / "f.zip", "w") as archive:
        archive.writestr("a.csv", TEXT), archive.writestr("b.csv", TEXT)
    with pytest.raises(BadData, match="holds 2 files"):
        read_table(tmp_path / "f.zip", Reading())
    (tmp_path / "f.csv").write_bytes("x,y\n1,Łódź\n".encode("cp1250"))
    assert read_table(tmp_path / "f.csv", Reading(encoding="cp1250"))["y"].levels().spellings == ["Łódź"]


def test_a_number_in_a_workbook_is_never_taken_for_thousands(tmp_path):
    pd.DataFrame({"typed": [1.234, 2.345], "text": ["1,5", "2,5"]}).to_excel(tmp_path / "f.xlsx", index=False)
    table = read_table(tmp_path / "f.xlsx", Reading())
    assert [table[name].numbers().tolist() for name in ("typed", "text")] == [[1.234, 2.345], [1.5, 2.5]]


def test_none_and_a_minus_are_values_of_text():
    assert from_frame(pd.DataFrame({"x": ["None", "-", "+", "NA"]}))["x"].levels().codes.tolist() == [
        0,
        1,
        2,
        -1,
    ]


def test_written_text_stays_text_and_reads_back(tmp_path):
    values, output = ["=HYPERLINK(1)", "+ve", "-1", "-", "@x", "a\x1b[2Jb"], io.StringIO()
    write_csv(output, [Column.of_text("=name", values)])
    assert output.getvalue().split() == ["'=name", "'=HYPERLINK(1)", "'+ve", "-1", "-", "'@x", "a\\x1b[2Jb"]
    (tmp_path / "f.csv").write_text(output.getvalue())
    assert read_table(tmp_path / "f.csv", Reading())["=name"].codes_in(values)[:5].tolist() == [0, 1, 2, 3, 4]


def column_in(tmp_path, text, name="x"):
    (tmp_path / "f.csv").write_text(text)
    return read_table(tmp_path / "f.csv", Reading())[name]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ('meds,x,y\n"1,2",1.025,0.5\n3,1.010,0.25\n', [1.025, 1.01]),
        ("x,y\n70.5 kg,a\n81 KG,b\n", [70.5, 81]),
        ("x,y\n-,a\nunknown,b\n", [np.nan, np.nan]),
        ("x,y\n12.5%,a\n(3),b\n", "per cent sign"),
        ('meds,x\n"1,2",1.025\n3,1.010\n', "decimals or thousands"),
        ('x,y,z\n1,"big,2\n2,b,3\n3,5" x,4\n4,c,5\n', "never closed"),
        ("x,y,z\n1,2,3\nJo Smith;2;3\n4,5,6\n", "row of 1 cells"),
    ],
)
def test_odd_numbers_are_read_rightly_or_not_at_all(tmp_path, text, numbers):
    if isinstance(numbers, str):
        with pytest.raises(BadData, match=numbers):
            column_in(tmp_path, text).numbers()
    else:
        np.testing.assert_array_equal(column_in(tmp_path, text).numbers(), numbers)


@pytest.mark.parametrize("pattern", ["{:08}", "1{:06}", "2024010112000{:05}"])
def test_the_ids_of_a_large_file_are_written_as_they_were_read(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(grid, "LARGE_CELLS", 0)
    text, output = "x\n" + "".join(pattern.format(number) + "\n" for number in range(3000)), io.StringIO()
    write_csv(output, [column_in(tmp_path, text)])
    assert output.getvalue() == text
