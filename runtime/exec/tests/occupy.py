"""Runs a command while this process has all of the GPU's memory but 1.5 GiB."""

import subprocess
import sys

import torch

taken = torch.empty(torch.cuda.mem_get_info()[0] - (3 << 29), dtype=torch.uint8, device="cuda")
sys.exit(subprocess.call(sys.argv[1:]))
