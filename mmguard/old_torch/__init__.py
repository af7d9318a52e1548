"""All that only old versions of torch need. Each file is named for the version that ends the need.

To drop support for the versions before one, delete its file and the lines that import it.
"""

import re

import torch

TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
