"""Writing one file harms nothing else."""

import os
import signal
import stat

import pytest

from opkiln._base.files import check_not_input, check_writable, replacing


def test_a_replaced_file_keeps_its_mode_owner_and_links(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target, 1234, 5678)
    link.symlink_to(target)
    before = target.stat()
    with replacing(link) as file:
        file.write(b"new")
    after = target.stat()
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert (stat.S_IMODE(after.st_mode), after.st_uid) == (0o640, before.st_uid)
    assert after.st_gid == before.st_gid


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link):
        with pytest.raises(OSError, match="it is a pipe"):
            check_writable(path)
        with pytest.raises(OSError, match="it is a pipe"), replacing(path):
            pass
    assert pipe.is_fifo()


def test_an_input_is_known_by_any_name(tmp_path):
    (source := tmp_path / "source").write_bytes(b"")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("soft", "hard", f"../{tmp_path.name}/source"):
        with pytest.raises(ValueError, match="would overwrite"):
            check_not_input(tmp_path / name, [source])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_leaves_the_old_file_and_no_other(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with replacing(target) as file:
                file.write(b"new")
                signal.raise_signal(signal.SIGTERM)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"old"
