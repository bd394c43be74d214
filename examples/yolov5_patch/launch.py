"""Run YOLOv5's training under oomguard, and leave the clone unedited.

    python launch.py [options of "oomguard run"] path/to/yolov5/train.py [its own options]

segment/train.py and classify/train.py work the same way.
"""

import sys

import oomguard.yolov5
from oomguard.cli import main

if __name__ == "__main__":
    oomguard.yolov5.patch()
    sys.exit(main(["run", *sys.argv[1:]]))
