"""Run Silero VAD's TorchScript file on a tone: python voice_activity.py silero_vad.jit"""

import sys

import numpy as np

import opscript

RATE, FRAME = 16_000, 512

vad = opscript.load(sys.argv[1])
tone = (0.5 * np.sin(0.1 * np.arange(3 * FRAME))).astype(np.float32)
for number, frame in enumerate(tone.reshape(-1, 1, FRAME)):  # the model keeps its state from frame to frame
    print(f"speech at {1000 * number * FRAME // RATE} ms: {vad(frame, RATE).item():.3f}")
