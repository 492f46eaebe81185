import json
import os
import re

import numpy as np
import PIL.Image
import pytest

FILE_FLAGS = "fields group axis raw join missing csv text size mode"
FLAGS = {
    "inspect": f"{FILE_FLAGS} batch_size memory_limit json verbose",
    "bench": f"{FILE_FLAGS} batch_size memory_limit seconds plot json verbose",
    "convert": f"{FILE_FLAGS} overwrite json verbose",
}


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_the_commands_and_exactly_their_flags(cli, command):
    assert re.search(rf"^  {command} [A-Z]+", cli.text("--help"), re.MULTILINE)
    listed = re.findall(r"^  --(\w+)", cli.text(f"{command} -h"), re.MULTILINE)
    assert listed == FLAGS[command].split()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no command was given"),
        ("show a.h5", "'show' is not a command"),
        ("inspect", "inspect needs FILE"),
        ("convert a.h5", "convert needs SOURCE... DEST"),
        ("inspect a.h5 --batch-size=3", "Did you mean --batch_size?"),
        ("inspect a.h5 --overwrite", "inspect has no flag --overwrite"),
        ("inspect a.h5 --batch_size=0", "--batch_size=0"),
        ("inspect a.h5 --axis", "Missing value for flag --axis"),
        ("inspect a.h5 --memory_limit=lots", "a size such as 500MB"),
        ("inspect a.h5 --fields=", "--fields has an empty name"),
        ("bench a.h5 --seconds=nan", "--seconds must be above 0"),
    ],
)
def test_a_wrong_line_has_status_2(cli, line, message):
    assert message in cli.error(line, status=2)


@pytest.mark.parametrize("line", ["inspect {}", "bench {}", "convert {} out.h5"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.h5", "no such file"),
        ("absent*.h5", "no file matches"),
        ("text.txt", "is not an HDF5 file"),
        ("cut.h5", "truncated"),
        ("cut.npy", "truncated"),
    ],
)
def test_a_bad_file_is_named_in_one_line(cli, write, tmp_path, line, name, message):
    write("cut.h5", {"x": np.ones(1000)})
    np.save("cut.npy", np.ones(1000))
    os.truncate("cut.h5", 4000)
    os.truncate("cut.npy", 4000)
    (tmp_path / "text.txt").write_text("1,2\n")
    (error,) = cli.error(f"{line.format(name)} --json").splitlines()
    assert name in error
    assert message in error
    assert not os.path.exists("out.h5")


def test_verbose_logs_the_read_path_for_one_run(cli, untidy):
    _, output, log = cli("inspect untidy.h5 --verbose --json")
    assert "untidy.h5:/x is read by whole chunks: it is stored with shuffle, gzip" in log
    assert json.loads(output)["rows"] == 40
    assert cli("inspect untidy.h5")[2] == ""


def test_a_warning_is_one_plain_line_on_stderr(cli):
    os.makedirs("pets/train")
    PIL.Image.new("RGB", (4, 4)).save("pets/train/1.png")
    (warning,) = cli("inspect pets")[2].splitlines()
    assert warning.startswith("jax-sgmc-data: warning: the labels are the subfolders")


def test_the_flags_are_not_global(cli, untidy):
    from absl import flags

    assert "batch_size=5" in cli.text("inspect untidy.h5 --batch_size=5")
    assert "batch_size=32" in cli.text("inspect untidy.h5")
    assert not set(FLAGS["bench"].split()) & set(flags.FLAGS)
