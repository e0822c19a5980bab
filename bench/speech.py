"""Speech for the benchmarks, from Debian's espeak-ng."""

import subprocess
import tempfile

import numpy as np
from scipy import signal
from scipy.io import wavfile

SENTENCES = [
    "The weather is nice today, so we are going for a walk in the park.",
    "Please remember to bring your keys and your phone when you leave the house.",
    "A small computer can turn speech into text without any help from the network.",
    "My sister works at the hospital, and she comes home late in the evening.",
]


def synthesize(text: str) -> np.ndarray:
    """Samples at 16 kHz."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", file.name, text], check=True)
        rate, samples = wavfile.read(file.name)
    return signal.resample_poly(samples / 32768, 16000, rate).astype(np.float32)
