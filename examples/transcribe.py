"""Turns a WAV file into text, with Whisper at 8 bits in an ExecuTorch program.

espeak-ng -w speech.wav "The weather is nice today."
python examples/transcribe.py speech.wav

The first run exports the program. A recording is cut every 30 seconds, whatever is being said.
"""

import argparse
import wave
from pathlib import Path

import numpy as np
import transformers

import opkiln


def read_wav(path: Path, rate: int) -> np.ndarray:
    """One channel of samples from -1 to 1, at ``rate`` a second."""
    try:
        with wave.open(str(path)) as file:
            form, data = file.getparams(), file.readframes(file.getnframes())
    except (EOFError, OSError, wave.Error) as error:
        raise SystemExit(f"can't read {path} as a WAV file: {error}") from None
    frames = len(data) // (form.sampwidth * form.nchannels)
    if form.sampwidth != 2 or frames * rate < form.framerate:
        raise SystemExit(f"{path} must hold 16-bit samples")
    samples = np.frombuffer(data, "<i2", frames * form.nchannels).reshape(frames, -1).mean(1)
    # Cutting the spectrum resamples without aliasing.
    length = frames * rate // form.framerate
    return np.fft.irfft(np.fft.rfft(samples / 32768), length) * (length / frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub id or a folder")
    parser.add_argument("--program", type=Path, help="the .pte; by default named after the model")
    options = parser.parse_args()

    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    extractor = processor.feature_extractor
    samples = read_wav(options.wav, extractor.sampling_rate)

    path = options.program or Path(f"{Path(options.model).name}.pte")
    if not path.exists():
        model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model).float()
        opkiln.quantize_(model, bits=8)
        opkiln.export_encoder_decoder(model, path)
    whisper = opkiln.EncoderDecoder(path)

    for start in range(0, len(samples), extractor.n_samples):
        piece = samples[start : start + extractor.n_samples]
        features = extractor(piece, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        ids = whisper.generate(features.input_features)
        print(processor.decode(ids, clean_up_tokenization_spaces=False).strip())


if __name__ == "__main__":
    main()
