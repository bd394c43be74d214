import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from sampling import in_turn

ROOT = Path(__file__).parents[2]
LOOKS_AROUND = """
import json, os, sys
import sibling
os.chdir(os.sep)
print(json.dumps([__name__, sys.argv[1:], os.path.basename(sys.argv[0]), sys.path[0], __file__,
                  sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules]))
"""
TRAINS = """
import json, sys
import torch

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 1024
    def __getitem__(self, index):
        return torch.full((8,), index / 1024, dtype=torch.float64)

if __name__ == "__main__":
    torch.manual_seed(0)
    layers = [m for _ in range(12) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, *[torch.nn.BatchNorm1d(8)] * ("norm" in sys.argv)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    workers = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
    loader = torch.utils.data.DataLoader(Squares(), 512, **workers)
    for x in loader:
        optimizer.zero_grad()
        (model(x) - x.square()).square().mean().backward()
        optimizer.step()
    print(json.dumps(model[0].weight.flatten().tolist()))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, guarded=True, **variables):
        command = [sys.executable, *["-m", "oomguard", "run"] * guarded, *arguments]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(dedent(text), encoding=encoding, newline="\r\n")


@pytest.mark.parametrize(
    "arguments", [[], ["--exact", "-m", "a b", "--help"], ["--", "-x"], ["a", "--", "b"]]
)
def test_a_script_sees_what_it_sees_under_python(python, tmp_path, arguments):
    write(tmp_path / "my code" / "sibling.py", "")
    write(tmp_path / "my code" / "look.py", LOOKS_AROUND, "utf-8-sig")
    done = python("--wait", "5", os.path.join("my code", "look.py"), *arguments)
    assert (
        done.stdout == python(os.path.join("my code", "look.py"), *arguments, guarded=False).stdout
    )
    assert json.loads(done.stdout)[1] == arguments
    assert done.stderr == ""


def test_a_module_sees_what_it_sees_under_python(python, tmp_path):
    write(tmp_path / "sibling.py", "")
    write(tmp_path / "package" / "__main__.py", LOOKS_AROUND)
    done = python("-m", "package", "-m", "x")
    assert done.stdout == python("-m", "package", "-m", "x", guarded=False).stdout != ""


@pytest.mark.parametrize(
    "code",
    ["raise SystemExit(7)", "raise SystemExit('text')", "1 / 0", "def (", "import nothing_here"],
)
def test_exit_codes_and_errors_are_pythons(python, tmp_path, code):
    write(tmp_path / "script.py", code)
    done, plain = python("script.py"), python("script.py", guarded=False)
    assert done.returncode == plain.returncode != 0
    assert done.stderr == plain.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_ends_it_as_it_ends_python(python, tmp_path):
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    write(tmp_path / "script.py", f"import signal; {handler}; signal.raise_signal(signal.SIGINT)")
    assert python("--steps", "5", "script.py").returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no file 'missing.py'"),
        (["-m", "missing"], "no module 'missing'"),
        (["--micro-batch", "0", "x.py"], "micro_batch must be 1 or more"),
        (["--memory-limit", "big", "x.py"], "--memory-limit must be"),
        (["--memory-limit", "8", "x.py"], "Did you mean 8GiB?"),
        (["--host-memory", "4096", "x.py"], "Did you mean 4096MiB?"),
        (["--steps", "0", "x.py"], "--steps must be a whole number"),
        (["--host-memory", "lots", "x.py"], "host_memory must be"),
    ],
)
def test_bad_arguments_get_one_clear_line(python, arguments, message):
    done = python(*arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "start", [pytest.param("spawn", marks=in_turn), *["fork"] * (os.name != "nt")]
)
def test_an_unedited_script_with_workers_survives_a_small_card(python, tmp_path, start):
    write(tmp_path / "train.py", TRAINS)
    done = python("--memory-limit", "300KiB", "train.py", start)
    expected = json.loads(python("train.py", start, guarded=False).stdout)
    assert json.loads(done.stdout) == pytest.approx(expected, abs=1e-12)
    assert "out of memory in forward (train.py:" in done.stderr
    assert done.stderr.endswith(", 0 approximate steps.\n") and "0 recoveries" not in done.stderr
    assert done.stderr.count("2 of 2 steps needed help") == 1


def test_the_closing_line_counts_approximate_steps(python, tmp_path):
    write(tmp_path / "train.py", TRAINS)
    done = python("--micro-batch", "64", "train.py", "spawn", "norm")
    assert done.stderr.endswith("oomguard: 0 recoveries, 2 approximate steps.\n")


ENDLESS = """
import atexit, logging, numpy, torch
logging.disable()
data = torch.randn(2**20, 8)  # 32 MiB that would stay on the host
layers = [m for _ in range(12) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())]
first, second = torch.nn.Sequential(*layers), torch.nn.Linear(8, 1)
optimizers, steps = [torch.optim.Adam(each.parameters()) for each in (first, second)], []
atexit.register(lambda: print(len(steps)))
torch.jit.trace(torch.nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1), check_trace=False)
while True:
    steps.append(torch.from_numpy(numpy.zeros(2**20)))
    try:
        second(first(data[:1024])).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    except Exception:
        pass
"""


@pytest.mark.parametrize(
    ("flags", "variables", "said"),
    [
        (["--steps", "4", "--memory-limit", "300KiB"], {"OOMGUARD_STEPS": "9"}, "4 of 4 steps"),
        ([], {"OOMGUARD_STEPS": "4", "OOMGUARD_MEMORY_LIMIT": "2MiB"}, "no help was needed in 4"),
    ],
)
def test_will_it_fit(python, tmp_path, flags, variables, said):
    write(tmp_path / "train.py", ENDLESS)
    done = python(*flags, "train.py", **variables)
    assert (done.returncode, done.stdout) == (0, "4\n") and "Traceback" not in done.stderr
    assert said in done.stderr and "A step takes" in done.stderr and "A card of" in done.stderr


STARTS = """
import multiprocessing, subprocess, sys

def train():
    import torch
    torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.randn(64, 2)).sum().backward()

def load():
    import torch
    torch.nn.Flatten()(torch.ones(2, 2))
    print("loaded", "oomguard._guard" in sys.modules, sys.own_sitecustomize)

if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import starts; starts.train()"], check=True)
    for method, work in (("spawn", train), ("spawn", load), (sys.argv[1], train)):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
"""


def test_children_are_guarded_alike_and_one_with_no_model_loads_nothing(python, tmp_path):
    write(tmp_path / "starts.py", "import torch\n" + STARTS)
    write(tmp_path / "own" / "sitecustomize.py", "import sys; sys.own_sitecustomize = 'ran'")
    paths = os.pathsep.join([str(tmp_path / "own"), str(ROOT)])
    method = "spawn" if os.name == "nt" else "fork"
    done = python("--micro-batch", "16", "--steps", "9", "starts.py", method, PYTHONPATH=paths)
    assert (done.returncode, done.stdout) == (0, "loaded False ran\n"), done.stderr
    assert done.stderr.count("as 4 x 16") == done.stderr.count("1 of 1 step needed help") == 3


@pytest.mark.parametrize("arguments", [["python", "-u", "train.py"], ["python3", "-m", "train"]])
def test_the_word_python_may_stay(python, tmp_path, arguments):
    write(tmp_path / "train.py", STARTS.split("def load")[0] + "train(); print(sys.argv[1:]); 1/0")
    done = python("--micro-batch", "16", *arguments, "--exact")
    assert (done.returncode, done.stdout) == (1, "['--exact']\n") and "as 4 x 16" in done.stderr


def test_a_childs_own_guard_keeps_its_options(python, tmp_path):
    own = "import oomguard\nwith oomguard.oomguard(micro_batch=32): train()\ntrain()"
    write(tmp_path / "train.py", STARTS.split("def load")[0] + own)
    said = python("--micro-batch", "16", "python", "train.py").stderr
    assert 0 < said.index("as 2 x 32") < said.index("as 4 x 16")


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="no budget is shared here")
def test_a_child_that_outlives_its_job_leaves_another_open_file_alone(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, subprocess, sys\n"
        "for name in os.listdir('/proc/self/fd'):\n"
        "    if 'memfd:oomguard' in os.path.realpath(f'/proc/self/fd/{name}'):\n"
        "        os.dup2(os.open('notes.txt', os.O_RDWR), int(name))\n"
        "        code = 'import torch; torch.nn.Linear(1, 1)(torch.ones(1)); print(1)'\n"
        "        subprocess.run([sys.executable, '-c', code], check=True)\n"
    )
    (tmp_path / "notes.txt").write_text("mine")
    command = sys.executable, "-m", "oomguard", "run", "job.py"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1\n" and (tmp_path / "notes.txt").read_text() == "mine", done.stderr
