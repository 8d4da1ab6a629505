"""Generated speech: `python speech.py DATA` has eSpeak NG read sentences aloud into DATA/speech."""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from generating import passages

RATE, CLIPS = 16_000, 64


def clips(data, count):
    for index in range(count):
        with wave.open(str(data / "speech" / f"{index}.wav")) as file:
            yield np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15


def make_clips(data):
    from scipy.signal import resample_poly

    (data / "speech").mkdir(exist_ok=True)
    for index, text in enumerate(passages(CLIPS, sentences=2)):
        path = str(data / "speech" / f"{index}.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, text], check=True)
        with wave.open(path) as file:
            spoken = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            samples = resample_poly(spoken * 0.9, RATE, file.getframerate())[: 30 * RATE]
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(samples.astype(np.int16).tobytes())


if __name__ == "__main__":
    make_clips(Path(sys.argv[1]))
