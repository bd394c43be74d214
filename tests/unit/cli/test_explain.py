import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import tracemalloc

import pytest

from oomguard._diagnosis.reading import read
from oomguard.cli import main

GiB = 2**30
SIZES = [
    f"{name}_bytes" for name in ("requested", "total", "free", "allocated", "reserved", "allowed")
]


def message(wanted="64.00 MiB", free="12.00 MiB", allocated="7.00 GiB", idle="20.00 MiB", more=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}. GPU 0 has a "
        f"total capacity of 8.00 GiB of which {free} is free. {more}Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and {idle} is reserved by PyTorch but unallocated. "
        "If that is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    )


SIBLINGS = "Including non-PyTorch memory, this process has 2.30 GiB memory in use. " + "".join(
    f"Process {pid} has 1.80 GiB memory in use. " for pid in (7, 8, 9)
)
LOG = f"""\
Epoch 1:  40%|####      | 4/10\rEpoch 1:  50%|#####     | 5/10
\u8bad\u7ec3\u5f00\u59cb, \u6b63\u5728\u52a0\u8f7d\u6570\u636e
Traceback (most recent call last):
  File "train.py", line 9, in <module>
    if "CUDA out of memory" in str(error): raise
{message()}

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed.
"""


@pytest.fixture
def explain(tmp_path, capsys):
    def run(log, *flags):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["explain", str(tmp_path / "log"), *flags]) == 0
        printed = capsys.readouterr().out
        assert printed.replace("\n", "").isprintable()
        assert printed.isascii() or not (flags or log.isascii())
        return json.loads(printed) if flags else printed

    return run


@pytest.mark.parametrize(
    "dress", ["{}", "step 1455\nTraceback (most recent call last):\nError: {}\ndone"]
)
@pytest.mark.parametrize("file", ["oom-messages.jsonl", "cases/messages.jsonl"])
def test_messages_that_users_have_met(explain, shared, dress, file):
    for line in (shared / file).read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        found = explain(dress.replace("{}", case["message"]), "--json")
        if case["id"] == "hip-200gib-free":  # its label leaves out what the message says
            case["reserved_bytes"] = round(68.63 * GiB) + round(14.93 * GiB)
        for name in ("kind", "cause", *SIZES):
            assert found[name] == pytest.approx(case.get(name), abs=1), (case["id"], name)


@pytest.mark.parametrize(
    "saved",
    [
        LOG.encode("utf-8-sig"),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        LOG.encode("utf-16")[:-1],
        LOG.encode("gbk"),
        b"\xff\x00\x81" + LOG.encode(),
        LOG.replace("\n", " "),
        LOG.replace(" ", "\u00a0"),
        LOG.replace("\n", "\n[rank3]: "),
        LOG.replace("GiB of", "GiB\r\nof").replace(
            "CUDA out of memory.", "CUDA out of \r\nmemory."
        ),
        LOG.replace("8.00", "\x1b[1;36m8.00\x1b[0m").replace("CUDA", "\x1b[31mCUDA\x1b[0m"),
        message(wanted="1.00 GiB") + "\nrestarted\n" + LOG,
        "\u0130" * 50 + LOG,
        *(module.compress(LOG.encode()) for module in (gzip, bz2, lzma)),
    ],
    ids=range(15),
)
def test_logs_as_saved(explain, saved):
    found = explain(saved, "--json")
    assert (found["kind"], found["cause"]) == ("device_oom", "too_large")
    assert [found[name] for name in SIZES] == [
        2**26,
        8 * GiB,
        12 * 2**20,
        7 * GiB,
        7 * GiB + 20 * 2**20,
        None,
    ]


@pytest.mark.parametrize(
    ("log", "first_fix"),
    [
        (message(), "with oomguard():"),
        (
            'File "/home/me/yolov5/train.py"\n' + message(),
            "import oomguard.yolov5; oomguard.yolov5.patch()",
        ),
        ('File "lightning/pytorch/trainer.py"\n' + message(), "OOMGuard()"),
        (
            message(allocated="1.00 GiB", more="Process 7 has 6.00 GiB memory in use. "),
            "another card",
        ),
        (message(free="6.00 GiB", allocated="1.00 GiB"), "page file"),
        (message(allocated="4.00 GiB", idle="3.00 GiB"), "=expandable_segments:True"),
        (
            "C:\\train.py " + message(allocated="4.00 GiB", idle="3.00 GiB"),
            "set PYTORCH_CUDA_ALLOC_CONF=max_split",
        ),
        (
            message(free="5.00 GiB", allocated="2.00 GiB", more="2.00 GiB allowed; "),
            "Raise or remove the limit",
        ),
        ("Unable to find a valid cuDNN algorithm to run convolution", "with oomguard():"),
        (message() + "\nCUDA error: device-side assert triggered", "Restart the process"),
        ("Out of memory error on GPU 0. Cannot allocate 1.5GB memory", "accumulate gradients"),
        ("CUDA Error: out of memory", "to a value that divides batch"),
        ("batch=48\nsubdivisions=16\nCUDA Error: out of memory", "to 24, which divides batch=48"),
        ("mini_batch = 8, batch = 64, time_steps = 1\nCUDA Error: out of memory", "to 16,"),
        ("batch=64\nsubdivisions=64\nCUDA Error: out of memory", "lower width and height"),
        (message(allocated="2.00 GiB", more=SIBLINGS), "map_location"),
        ("No available memory for the cache blocks.", "--max-model-len"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", "--mem="),
        ("CANCELLED DUE TO TIME LIMIT\nsrun: exited with exit code 137", "--time"),
    ],
    ids=range(19),
)
def test_the_likeliest_fix_comes_first(explain, log, first_fix):
    assert first_fix in explain(log).split("  1. ")[1].splitlines()[0]


def test_messages_that_are_easily_misread(explain, shared):
    for line in (shared / "cases/misread-messages.jsonl").read_text("utf-8").splitlines():
        case = json.loads(line)
        found = explain(f"{case.get('exception', 'Error')}: {case['message']}", "--json")
        assert found["kind"] == case["kind"]
        assert found["total_bytes"] == pytest.approx(case.get("total_bytes"), abs=1)


def test_a_request_beyond_any_card_gets_no_advice_about_batches(explain):
    printed = explain(message(wanted="131072.00 GiB"))
    assert "corrupt" in printed and "another card" in printed
    assert "batch" not in printed and "oomguard" not in printed


@pytest.mark.parametrize(
    "name", ["Jos\u00e9", "M\u00fcller", "\u00e9t\u00e9", "\u0418\u0432\u0430\u043d"]
)
def test_utf_8_with_accents_is_read_as_that(explain, name):
    assert name in explain(f"\x1b[1mCUDA out of memory in /home/{name}/x.py", "--json")["message"]


def test_control_codes_and_markup_stay_text(explain):
    printed = explain("CUDA out of memory [bold]x[/bold] \x1b]0;title\x07 \u202e")
    assert "[bold]x[/bold] \\x1b]0;title\\x07 \\u202e" in printed


def test_standard_input_and_a_log_with_no_shortage(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"KeyError: 'memory'")))
    assert main(["explain", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kind"] == "other"


@pytest.mark.parametrize(
    ("data", "said"),
    [(None, "cannot read"), (b"", "is empty"), (gzip.compress(LOG.encode())[:-20], "cannot read")],
    ids=["missing", "empty", "cut short"],
)
def test_a_file_that_is_no_use(tmp_path, capsys, data, said):
    if data is not None:
        (tmp_path / "log").write_bytes(data)
    with pytest.raises(SystemExit) as caught:
        main(["explain", str(tmp_path / "log")])
    assert caught.value.code == 2 and said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("log", "is_known"),
    [
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x2 and 3x1)", True),
        ("FrobnicatorError: the arena is spent", False),
        ("AttributeError: no such thing (ignored)\nFatal: there is not enough memory left", False),
        ("Error: not enough memory\nDuring handling of it:\nTypeError: None is no list", False),
        ("KeyError: 'survived'\n" + "loss 0.1\n" * 2000 + "Aborted", False),
        ("UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED", False),
    ],
    ids=range(6),
)
def test_only_a_known_error_is_called_no_shortage(explain, log, is_known):
    found, printed = explain(log, "--json"), explain(log)
    assert (found["kind"], found["recognised"]) == ("other", is_known)
    assert ("not a shortage" in printed, "What to check" in printed) == (is_known, not is_known)


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "gbk"])
@pytest.mark.parametrize("terminal", ["utf-8", "gbk", "cp1252"])
def test_chinese_is_quoted_as_it_is_where_the_terminal_can(
    tmp_path, monkeypatch, saved_as, terminal
):
    words = "\u9875\u9762\u6587\u4ef6\u592a\u5c0f\uff0c\u65e0\u6cd5\u5b8c\u6210\u64cd\u4f5c"
    (tmp_path / "log").write_text(f"ImportError: DLL load failed: {words}\n", saved_as)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), terminal))
    assert main(["explain", str(tmp_path / "log")]) == 0
    printed = sys.stdout.buffer.getvalue().decode(terminal)
    assert (ascii(words)[1:-1] if terminal == "cp1252" else words) in printed


@pytest.mark.parametrize("size", [1, 37, 4001, 9973])
def test_it_does_not_matter_where_a_log_is_cut_into_parts(size):
    log = "\x1b[1m50%|###   |\r" * 700 + "yolov5 " + LOG + "still killed jobs " * 700
    parts = (log[start : start + size] for start in range(0, len(log), size))
    assert read(parts) == read(log) and read(log).total == 8 * GiB


def test_memory_does_not_grow_with_the_log(explain):
    def peak(parts):
        bars = "\r\U0001f680 45%|\u2588\u2588  | 45/100 CUDA out of memory" * 400
        tracemalloc.start()
        try:
            assert read(bars for _ in range(parts)).kind == "device_oom"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.2 * peak(4)
    assert explain("\u2588 " * 2**19 + LOG, "--json")["total_bytes"] == 8 * GiB


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_that_cannot_be_written():
    closed, pipe = os.pipe()
    os.close(closed)
    command = [sys.executable, "-m", "oomguard", "explain"]
    with open("/dev/full", "wb") as full, open(pipe, "wb") as unread:
        for output, said in (
            (full, b"oomguard: cannot go on: No space left on device\n"),
            (unread, b""),
        ):
            done = subprocess.run(
                command, input=LOG.encode(), stdout=output, stderr=subprocess.PIPE
            )
            assert (done.returncode, done.stderr) == (2, said)
