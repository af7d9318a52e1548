"""The command itself, and the same from Python."""

import os
import subprocess
import sys

import pytest

import mmguard
from mmguard.cli import main
from tests.conftest import ROOT
from tests.explain import founding, logs


@pytest.mark.parametrize(
    ("log", "status", "start"),
    [
        (logs.header(3) + logs.losses([2.0, 1.9], 3), 0, "Found nothing wrong"),
        (logs.header(3), 0, "Found no error, and no loss line"),
        (founding.TOOD_CLAMPED, 1, "Found 1 problem"),
        (logs.traceback("KeyError: 'x'"), 1, "Found 1 problem"),
    ],
    ids=["healthy", "only the start", "collapse", "unknown"],
)
def test_exit_status(tmp_path, capsys, log, status, start):
    path = tmp_path / "журнал 1.log"
    path.write_text(log)
    assert main(["explain", str(path)]) == status
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize("text", ["a shopping list", "\n \n", '{"images": []}', "step,loss\n1,nan"])
def test_text_in_which_nothing_was_understood_does_not_pass(tmp_path, capsys, text):
    path = tmp_path / "train.log"
    path.write_text(text)
    assert main(["explain", str(path)]) == 2
    assert "nothing in this text was understood" in capsys.readouterr().err


def test_what_cannot_be_read(tmp_path, capsys):
    (tmp_path / "file").touch()
    for name, reason in [("none.log", "No such file"), ("file/a.log", "Not a directory")]:
        path = tmp_path / name
        assert main(["explain", str(path)]) == 2
        assert capsys.readouterr().err.startswith(f"mmguard: cannot read '{path}': {reason}")


def test_standard_input_an_ascii_console_and_no_heavy_imports():
    script = (
        "import sys; from mmguard.cli import main; status = main(['explain', '-']);"
        "print(*{name.split('.')[0] for name in sys.modules}, file=sys.stderr); sys.exit(status)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=founding.TOOD.replace("/ana/", "/安娜/").encode("utf-16"),
        capture_output=True,
        cwd=ROOT,
        env=dict(os.environ, PYTHONIOENCODING="ascii"),
    )
    assert done.returncode == 1 and b"/home/\\u5b89\\u5a1c/TOOD" in done.stdout
    loaded = set(done.stderr.decode().split())
    assert not loaded & {"torch", "numpy"}
    assert {name for name in loaded if name.startswith("mm")} - {"mmap"} == {"mmguard"}


@pytest.mark.parametrize(
    "imports",
    [
        "import mmguard",
        "import mmguard.explain.reader, mmguard",
        "import mmguard; mmguard.explain; from mmguard.explain import reader",
        "from mmguard import explain; import mmguard.explain.reader as reader, mmguard",
    ],
)
def test_python_prints_what_the_command_does_in_any_order_of_import(tmp_path, capsys, imports):
    path = tmp_path / "train.log"
    path.write_text(founding.SSD)
    main(["explain", str(path)])
    script = f"{imports}; print(mmguard.explain({str(path)!r})); mmguard.explain.reader.read_starts"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed == capsys.readouterr().out


def test_python_gets_findings(tmp_path):
    path = tmp_path / "train.log"
    path.write_text(founding.SSD)
    result = mmguard.explain(path)
    (finding,) = result.findings
    assert (finding.code, finding.severity, result.passed) == ("label-range", "error", False)
    assert finding.location.files == (str(path),) and "num_classes" in finding.fixes[0].advice
    assert "cur_target" in founding.SSD.splitlines()[finding.location.line - 1]
    with pytest.raises(mmguard.GuardError, match="cannot read"):
        mmguard.explain(tmp_path / "none.log")
