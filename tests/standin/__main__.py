"""Runs a module on the stand-in GPU: python -m tests.standin MODULE [ARGUMENT ...]"""

import runpy
import sys

from . import gpus

del sys.argv[0]
with gpus():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
