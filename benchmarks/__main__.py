import argparse
import logging
import platform

import torch

from . import card, overhead, peers, pressure, scaling

SECTIONS = {
    "idle": overhead.idle,
    "accumulation": overhead.accumulation,
    "settled": pressure.extra_forward,
    "yolov5": pressure.yolov5,
    "first": pressure.first_step,
    "lengths": pressure.random_lengths,
    "scaling": scaling.tenfold,
    "peers": peers.compare,
}

parser = argparse.ArgumentParser("python -m benchmarks", description="Measure what oomguard costs.")
parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)} (default: all)")
names = parser.parse_args().sections or list(SECTIONS)
if unknown := [name for name in names if name not in SECTIONS]:
    parser.error(f"no such section: {', '.join(unknown)}")

logging.getLogger("oomguard").setLevel(logging.ERROR)
device = torch.cuda.get_device_name() if card.ON_GPU else f"one {platform.machine()} CPU thread"
print(f"PyTorch {torch.__version__} on {device}. Ratios are medians, with their 95% intervals.")
for name in names:
    print(f"\n{name}: {SECTIONS[name].__doc__}")
    for row in SECTIONS[name]():
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
