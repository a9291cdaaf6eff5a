"""Kernels written in C, called eagerly and from a script. In this folder:

opscript gen ops.yaml --target c --out build
gcc -O2 -shared -fPIC -Ibuild kernels.c build/audio_glue.c -o build/libaudio.so
python main.py
"""

import numpy as np

import opscript
from opscript import Tensor

audio = opscript.library.load_library("build/libaudio.so")


@opscript.script
def normalise(x: Tensor) -> Tensor:
    smooth = x.clone().smooth_(0.5)
    return smooth / audio.peak(smooth).level[:, None]


x = np.array([[0, 4, -10, 0], [2, 2, 0, 0]], np.float32)
print(audio.peak(x).position)
print(normalise(x).tolist())
