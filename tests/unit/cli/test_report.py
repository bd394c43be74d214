import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from oomguard import ApproximateStepWarning, accumulate, oomguard
from oomguard.cli import main
from oomguard.testing import memory_limit

from parts import mlp

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="rehearses on the CPU")


def write_log():
    """Two roomy steps, three on a small card, one approximate, and one by accumulate."""
    model, norm, x = mlp(), mlp(extra=nn.BatchNorm1d), torch.randn(256, 8)
    for size in ("8MiB",) * 2 + ("400KiB",) * 3:
        with memory_limit(size), oomguard():
            model(x).sum().backward()
    with pytest.warns(ApproximateStepWarning), oomguard(micro_batch=64):
        norm(x).sum().backward()
    other = mlp()
    accumulate(lambda x: other(x).mean(), x, micro_batch=32)


def rows(text):
    cells = ([cell.strip() for cell in line.split("|")[1:5]] for line in text.splitlines())
    return [row for row in cells if row and row[0][:1].isdigit()]


def test_a_report_after_a_kill(tmp_path, monkeypatch, capsys):
    log = tmp_path / "run.jsonl"
    log.write_text('{"version": 1, "run": "killed in the mid')
    monkeypatch.setenv("OOMGUARD_LOG", str(log))
    write_log()
    assert main(["report", str(log), "--plot", str(tmp_path / "out.png")]) == 0
    printed = capsys.readouterr().out
    assert "steps 7, approximate 1, recoveries 1" in printed and "skipped: 1" in printed
    assert [row[1:] for row in rows(printed)] == [
        ["whole", "all", "yes"],
        ["split", "86", "yes"],
        ["split", "64", "NO"],
        ["split", "32", "yes"],
    ]
    assert "5 of 7 steps needed help" in printed and "A card of about" in printed
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_format_1_opens_whole(tmp_path, capsys, encoding):
    (tmp_path / "log").write_text((HERE / "log_1.jsonl").read_text(), encoding, newline="\r\n")
    assert main(["report", str(tmp_path / "log")]) == 0
    printed = capsys.readouterr().out
    assert [row[0] for row in rows(printed)] == [
        "1-2",
        "3",
        "4-5",
        "6",
        "7",
    ] and "skipped" not in printed
    assert "5 of 7 steps needed help" in printed and "APPROXIMATE" in printed


def test_ranks_share_one_log(tmp_path):
    code = "from oomguard._report.event_log import write\n"
    code += "for n in range(2000): write({'text': 'x' * n})"
    (tmp_path / "writes.py").write_text(code)
    command = [
        sys.executable,
        "-m",
        "oomguard",
        "run",
        "--log",
        tmp_path / "log",
        tmp_path / "writes.py",
    ]
    ranks = [subprocess.Popen(command, cwd=HERE.parents[2]) for _ in range(3)]
    assert [rank.wait(60) for rank in ranks] == [0] * 3
    entries = [json.loads(line) for line in (tmp_path / "log").read_text().split("\n") if line]
    assert len(entries) == 6000 and len({entry["run"] for entry in entries}) == 3


def test_a_log_that_cannot_be_written_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OOMGUARD_LOG", str(tmp_path / "missing" / "log"))
    for _ in range(2):
        with oomguard():
            mlp()(torch.randn(2, 8))
    assert len(caplog.messages) == 1 and "without its log" in caplog.text


@pytest.mark.parametrize(
    ("text", "said"),
    [("hello", "not a log"), ('{"version": 1}', "not a log"), ('{"version": 2}', "later")],
)
def test_a_file_that_is_no_log(tmp_path, capsys, text, said):
    (tmp_path / "log").write_text(text)
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path / "log")])
    assert said in capsys.readouterr().err
