import gzip
import pathlib
import re

import numpy as np
import pytest

from tests.support import assert_same

CLEAN = "id,dose,site\n20000001,0.5,NA\n2,1.25,DE\n"


def save(content, name="a.csv"):
    pathlib.Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def assert_is_clean(found, copies=1):
    assert_same(found.rows["id"], np.array([20000001, 2] * copies))
    assert_same(found.rows["dose"], np.array([0.5, 1.25] * copies))
    assert [label.strip() for label in found.decoded("site")] == ["NA", "DE"] * copies


@pytest.mark.parametrize("line", ["inspect {}", "convert {} out.h5"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.replace(",", ", ").strip(),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n"),
    ],
)
def test_text_as_people_save_it_gives_the_same_rows(load, line, content):
    save(content)
    assert_is_clean(load(line.format("a.csv")))


def test_files_line_up_by_name_whatever_their_dialects(load):
    save(gzip.compress(CLEAN.encode()), "part2.csv.gz")
    save("site;dose;id\nNA;0.5;20000001\nDE;1.25;2\n", "part10.csv")
    assert_is_clean(load("inspect part*"), copies=2)


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (
            "id;dose;site\n20000001;0,5;NA\n2;1,25;DE\n",
            "column 'dose'.*decimal=','",
            "--csv decimal=,",
        ),
        ("Trial 4\n" + CLEAN, "--csv skiprows=1", "--csv skiprows=1"),
        ("Trial 4,,\n" + CLEAN, "skiprows=1", "--csv skiprows=1"),
        (CLEAN + "3,?,DE\n", "column 'dose'.*na_values='.'", "--csv na_values=? --missing=drop"),
        (CLEAN + ",,\n", "nulls in .*--missing=drop", "--missing=drop"),
        (CLEAN.encode("utf-16"), "encoding=", "--csv encoding=utf-16"),
    ],
)
def test_what_the_sniffer_leaves_unclear_names_an_option_that_works(
    cli, load, content, message, flags
):
    save(content)
    assert re.search(message, cli.error("convert a.csv out.h5"))
    assert_is_clean(load(f"inspect a.csv {flags}"))


def test_a_point_that_may_set_off_thousands(cli, load):
    save("n;site\n1.234;a\n12;b\n")
    assert "'1.234' in the column 'n'" in cli.error("inspect a.csv")
    assert load("inspect a.csv --csv decimal=.").rows["n"].tolist() == [1.234, 12]
    assert load("inspect a.csv --csv thousands=. --csv decimal=,").rows["n"].tolist() == [1234, 12]


def test_leading_zeros_are_kept_only_as_labels(cli, load):
    save("zip,n\n007,1\n07,2\n")
    assert "--text=zip" in cli.error("inspect a.csv")
    assert load("inspect a.csv --text=zip").decoded("zip") == ["007", "07"]
    assert list(load("inspect a.csv --fields=n").rows) == ["n"]


def test_a_first_line_of_numbers_is_in_doubt(cli, load):
    save("2019,2020\n3,4\n")
    assert "header=false" in cli.error("inspect a.csv")
    assert load("inspect a.csv --csv header=true").rows["2020"].tolist() == [4]
    assert load("inspect a.csv --csv header=false").rows["column1"].tolist() == [2020, 4]


def test_a_value_far_down_decides_a_columns_type(load):
    save("n,m\n" + "1,2\n" * 100_000 + "1.5,2\n")
    assert load("inspect a.csv").rows["n"][-1] == 1.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "site,n\na,1\nb,2\nTotal,3\n", "has 'Total' in the column 'site'"),
        ("a.csv", CLEAN + " \n" + CLEAN, "one column of text"),
        ("a.csv", "x,y\n1,2.5 mm\n2,3 mm\n", "numbers in the column 'y'"),
        ("a.csv", "x,y\n1,a\n#DIV/0!,b\n2,c\n", "also ['#DIV/0!']"),
        ("a.csv", "x,y\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv.gz", gzip.compress(CLEAN.encode() * 50, mtime=0)[:40], "a.csv.gz"),
        ("a.csv.xz", "x", "Unpack it"),
    ],
)
def test_what_is_no_table_of_data_is_refused(cli, name, content, message):
    save(content, name)
    assert message in cli.error(f"inspect {name}")


@pytest.mark.slow
def test_text_is_timed(load):
    save(CLEAN)
    assert_is_clean(load("bench a.csv --seconds=0.01"))


@pytest.mark.parametrize("line", ["inspect {} --text=word", "convert {} out.h5 --text=word"])
def test_apostrophes_are_no_quotes(load, line):
    words = ["one", "'tis", "three", "dogs'", "five"]
    save("word,n\n" + "".join(f"{word},{n}\n" for n, word in enumerate(words)))
    assert load(line.format("a.csv")).decoded("word") == words


def test_quotation_marks_between_tabs_are_in_doubt(cli, load):
    save('word\tn\n"a\t1\nb\t2\nc"\t3\nd\t4\n', "a.tsv")
    assert "quotechar=" in cli.error("inspect a.tsv --fields=n")
    assert load("inspect a.tsv --csv quotechar=").rows["n"].tolist() == [1, 2, 3, 4]
    assert load('inspect a.tsv --csv quotechar="').rows["n"].tolist() == [3, 4]


@pytest.mark.parametrize("path", ["id=3/a.csv", "a[1].csv"])
def test_a_files_path_has_no_say_in_its_rows(load, path):
    pathlib.Path("id=3").mkdir()
    save("id,dose,site\n9,9.5,FR\n", "a1.csv")
    save(CLEAN, path)
    assert_is_clean(load(f"inspect {path}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("?,1.5,cat\n3,2.5,dog\n5,3.5,cat\n", "header=false"),
        ("x,n\nNA,1\nNA,2\n10,3\nNA,4\n2.5,5\nNA,6\n", "na_values='NA'"),
        ("id,n\n20000001,1\nNaN,2\n", "na_values='NaN'"),
        ("sim,n\n89014103211118510720,1\n89014103211118510721,2\n", "--text=sim"),
    ],
)
def test_cells_that_would_be_misread_are_refused(cli, content, message):
    save(content)
    assert message in cli.error("inspect a.csv")


def test_a_total_is_found_in_any_file(cli):
    save("site,n\na,1\nb,2\nTotal,3\n")
    save("site,n\na,1\nb,2\n", "b.csv")
    assert "has 'Total' in the column 'site'" in cli.error("inspect a.csv b.csv")
