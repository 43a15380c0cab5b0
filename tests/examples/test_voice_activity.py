import re
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

from examples.voice_activity import CHUNK, chunks
from tests.examples.commands import run_example

RATE = 48_000
PHRASES = ["Hello, thank you for calling", "I would like to book a table for two"]
FORMATS = [
    (8_000, 1, "ULAW"),
    (8_000, 1, "PCM_U8"),
    (16_000, 1, "PCM_16"),
    (44_100, 2, "PCM_16"),
    (48_000, 2, "PCM_24"),
    (48_000, 1, "FLOAT"),
]


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """Two phrases between silences, and the times at which each starts and ends."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng, which speaks the test's sentences, is not installed")
    path = tmp_path_factory.mktemp("speech") / "phrase.wav"
    parts = [np.zeros(RATE)]
    for phrase in PHRASES:
        subprocess.run(["espeak-ng", "-w", path, phrase], check=True)
        samples, rate = soundfile.read(path)
        parts += [soxr.resample(np.trim_zeros(samples), rate, RATE), np.zeros(2 * RATE)]
    return np.concatenate(parts), np.cumsum([len(part) for part in parts[:-1]]) / RATE


def times_by_file(printed):
    rows = (line.rsplit(": ", 1) for line in printed.splitlines())
    return {path: [float(t) for t in re.findall(r"[\d.]+", times)] for path, times in rows}


def test_concurrent_calls_in_every_format_each_get_their_own_segments(call, tmp_path):
    samples, times = call
    expected = {}
    for index, (rate, channels, subtype) in enumerate(FORMATS * 4):
        delay = index / 10
        sound = soxr.resample(np.pad(samples, (round(delay * RATE), 0)), RATE, rate)
        if channels == 2:  # the speaker is on the right alone
            sound = np.column_stack([np.zeros_like(sound), sound])
        path = str(tmp_path / f"{index}-{rate}-{subtype}.wav")
        soundfile.write(path, sound, rate, subtype)
        expected[path] = times + delay

    done = run_example("voice_activity", *expected)
    found = times_by_file(done.stdout)
    assert found.keys() == expected.keys()
    for path, times in expected.items():
        np.testing.assert_allclose(found[path], times, atol=0.25, err_msg=path)
    steps, calls = re.search(r"(\d+) steps in (\d+) engine calls", done.stderr).groups()
    assert int(calls) < int(steps)


def test_noise_is_not_speech_and_a_bad_file_stops_nothing(tmp_path):
    noise, empty, text, missing = (tmp_path / f"{name}.wav" for name in "abcd")
    soundfile.write(noise, np.random.default_rng(0).normal(0, 0.05, 2 * RATE), RATE)
    soundfile.write(empty, np.zeros(0), RATE)
    text.write_text("not a sound")
    done = run_example("voice_activity", text, missing, noise, empty, status=1)
    assert sorted(done.stdout.splitlines()) == [f"{noise}: no speech", f"{empty}: no speech"]
    assert f"{text}: Format not recognised" in done.stderr
    assert f"{missing}: [Errno 2]" in done.stderr


def test_chunks_hold_every_sample_once(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, 40_001).astype(np.float32)
    soundfile.write(tmp_path / "call.wav", samples, 16_000, "FLOAT")
    joined = np.concatenate(list(chunks(tmp_path / "call.wav")), axis=1)[0]
    np.testing.assert_allclose(joined, np.pad(samples, (0, -len(samples) % CHUNK)), atol=1e-6)
