"""Drives Genie's pipeline on the bundle in the working directory: in_pipeline.py TURNS LOGITS.

A turn has its `parts`, each a text or a list with a file of pixels, and the answer to `force`.
"""

import json
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_float, c_int32, c_uint32
from pathlib import Path

import numpy as np

from qexport.genie.dialog import call
from qexport.genie.pipeline import Pipeline

forced, logits = [], []


@CFUNCTYPE(None, c_uint32, POINTER(c_float), c_uint32, POINTER(c_int32))
def sample(size, scores, _, chosen):
    logits.append(np.ctypeslib.as_array(scores, (size // 4,)).copy())
    chosen[0] = forced.pop(0)


call("GenieSampler_registerCallback", b"forced", sample)
kinds = ("image-encoder", "text-encoder", "text-generator")
configs = {kind: json.loads(Path(f"{kind.replace('-', '_')}.json").read_text()) for kind in kinds}
generator = configs["text-generator"]["text-generator"]
generator["sampler"] = {"version": 1, "type": "custom", "callback-name": "forced"}
generator["engine"]["backend"]["QnnHtp"]["poll"] = False
pipeline = Pipeline(configs, lambda text: None)
for turn in json.loads(sys.argv[1]):
    forced[:] = turn["force"]
    pipeline.ask([p if isinstance(p, str) else Path(p[0]).read_bytes() for p in turn["parts"]])
np.save(sys.argv[2], np.array(logits))
os._exit(0)  # the native libraries are slow to unload
