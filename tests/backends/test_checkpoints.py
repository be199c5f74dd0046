"""A checkpoint is whole or absent."""

import errno
import shutil

import pytest

from rftkit.backends import Checkpoints
from rftkit.errors import RunError, UsageError


def write(checkpoints, *steps):
    for step in steps:
        with checkpoints.writing(step) as folder:
            (folder / "weights").write_text(str(step))
            assert step not in checkpoints.steps()


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(RunError, match="Make room"), Checkpoints(tmp_path).writing(0) as folder:
        (folder / "weights").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list((tmp_path / "checkpoints").iterdir())


def test_what_a_killed_process_left_is_ignored_and_removed(tmp_path):
    for name in (".0001.partial", ".0000.deleted"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
        (tmp_path / "checkpoints" / name / "half").touch()
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.steps() == []

    write(checkpoints, 0, 1, 10_000)
    checkpoints.keep_only({1, 10_000})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["0001", "10000"]
    assert {path.name for path in checkpoints.open(1).iterdir()} == {"weights", "rftkit.json"}


@pytest.mark.parametrize("manifest", ["", "[]", "{}", '{"format_version": "new"}'])
def test_a_damaged_checkpoint_is_a_clear_error(tmp_path, manifest):
    write(checkpoints := Checkpoints(tmp_path), 0)
    (checkpoints.path(0) / "rftkit.json").write_text(manifest)
    with pytest.raises(UsageError, match="missing or damaged"):
        checkpoints.open(0)


@pytest.mark.parametrize("symlinks", [True, False])
def test_links_survive_copying_the_run(tmp_path, symlinks):
    write(checkpoints := Checkpoints(tmp_path / "run"), 0, 1)
    checkpoints.link("best", 0)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=symlinks)
    shutil.rmtree(tmp_path / "run")
    assert (copy / "best" / "weights").read_text() == "0"
    Checkpoints(copy).link("best", 1)
    assert (copy / "best" / "weights").read_text() == "1"
