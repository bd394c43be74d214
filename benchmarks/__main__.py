import argparse
import logging
import platform
import sys

import torch

from . import bus, card, floor, overhead, pairing, parts, pressure, runs, scaling, speed

SECTIONS = {
    "bus": bus.host_memory,
    "idle": overhead.idle,
    "accumulation": overhead.accumulation,
    "settled": pressure.extra_forward,
    "yolov5": pressure.yolov5,
    "first": pressure.first_step,
    "lengths": pressure.random_lengths,
    "scaling": scaling.tenfold,
    "runs": runs.whole_runs,
    "speed": speed.four_models,
    "floor": floor.five_jobs,
    "parts": parts.beside_pytorchs,
}

parser = argparse.ArgumentParser("python -m benchmarks", description="Measure what oomguard costs.")
parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)} (default: all)")
parser.add_argument("--quick", action="store_true", help="few rounds, and so wide intervals")
arguments = parser.parse_args()
names, pairing.is_quick = arguments.sections or list(SECTIONS), arguments.quick
if unknown := [name for name in names if name not in SECTIONS]:
    parser.error(f"no such section: {', '.join(unknown)}")

logging.getLogger("oomguard").setLevel(logging.ERROR)
device = torch.cuda.get_device_name() if card.ON_GPU else f"one {platform.machine()} CPU thread"
device += ", in simulated time" * bool(card.softcard)
print(f"PyTorch {torch.__version__} on {device}. Ratios are medians, with their 95% intervals.")
failed = False
for name in names:
    print(f"\n{name}: {SECTIONS[name].__doc__}")
    try:
        for row in SECTIONS[name]():
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
    except torch.OutOfMemoryError as error:  # the other sections are still worth having
        failed = True
        print(error)
sys.exit(failed)
