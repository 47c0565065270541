"""Turns speech in a WAV file of any length into text, with Whisper."""

import argparse
import sys

import soundfile
import soxr
import transformers

import pumice

RATE = 16_000


def read_audio(path):
    """As Whisper wants it: one channel of floats at 16 kHz."""
    try:
        with open(path, "rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except soundfile.LibsndfileError as error:
        sys.exit(f"Cannot read {path} as audio: {error.error_string} Convert it to WAV first.")
    if not len(samples):
        sys.exit(f"{path} has no samples.")
    return soxr.resample(samples.mean(1), rate, RATE)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a WAV file of any rate, width and number of channels")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    args = parser.parse_args(arguments)
    audio = read_audio(args.file)

    model = pumice.from_pretrained(args.model, precision=args.precision)
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    inputs = processor(audio, sampling_rate=RATE, truncation=False, return_attention_mask=True, return_tensors="pt")
    (segments,) = model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    for segment in segments:
        text = processor.decode(segment["tokens"], skip_special_tokens=True)
        print(f"[{segment['start']:6.2f} to {segment['end']:6.2f}] {text.strip()}")


if __name__ == "__main__":
    main()
