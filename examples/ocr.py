"""Reads every line of text in pictures with PP-OCR: detect, crop, classify and recognise.

The stages overlap across pages and lines. Run: python -m examples.ocr PAGE.png [PAGE.jpg ...]
"""

import argparse
import sys

import trio

import asyncinfer
from asyncinfer import each, keep
from examples.ocr_stages import crop_lines, decode, for_classifier, for_detector, for_recogniser
from examples.pictures import read_picture
from examples.real_models import ppocr


async def load_ocr(runtime):
    """A pipeline from an RGB array to the list of its lines of text."""
    detector, classifier, recogniser = [
        await runtime.load(await trio.to_thread.run_sync(ppocr, stage), name=stage)
        for stage in ("detect", "classify", "recognise")
    ]
    read_line = runtime.pipeline(
        for_classifier, keep(direction=classifier), for_recogniser, recogniser, decode
    )
    return runtime.pipeline(for_detector, keep(detected=detector), crop_lines, each(read_line))


async def main(paths):
    status = 0
    async with asyncinfer.open_runtime() as runtime:
        read_file = runtime.pipeline(read_picture, await load_ocr(runtime))
        # A page is large, so only a few are in flight at once.
        async with read_file.map(paths, window=4, errors="return", with_inputs=True) as pages:
            async for path, lines in pages:
                if isinstance(lines, Exception):
                    print(f"{path}: {lines}", file=sys.stderr)
                    status = 1
                else:
                    print(f"== {path}", *lines, sep="\n")
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+")
    sys.exit(trio.run(main, parser.parse_args().pictures))
