"""Embeds each line of a text file, however large, in flat memory.

It prints {"line": 1, "embedding": [...]} for each line, in order. Blank lines are passed over. A
bad line is reported by number and the job goes on, to end with status 1.
Run: python -m examples.bulk_embed SENTENCES.txt > vectors.jsonl
"""

import argparse
import json
import sys

import trio
from tqdm import tqdm

import asyncinfer
from examples.embedding import load_minilm, pool, tokenise

MAX_CHARACTERS = 20_000


def numbered_lines(file):
    """Each line that is not blank. Of an overlong one, just enough is kept to tell that it is."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_CHARACTERS)
        if line.strip() or len(line) == MAX_CHARACTERS:
            yield number, line


def checked_inputs(numbered_line):
    _, line = numbered_line
    if len(line) == MAX_CHARACTERS:
        raise ValueError(f"it reaches the limit of {MAX_CHARACTERS} characters")
    if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
        raise ValueError("it is damaged, or the file needs another --encoding")
    return tokenise(line)


async def main(file):
    total, bad = None, 0
    if file.seekable():
        total = sum(1 for _ in numbered_lines(file))
        file.seek(0)
    async with asyncinfer.open_runtime() as runtime:
        embed = runtime.pipeline(checked_inputs, await load_minilm(runtime), pool)
        async with embed.map(numbered_lines(file), errors="return", with_inputs=True) as results:
            with tqdm(total=total, unit=" lines") as progress:
                async for (number, _), result in results:
                    if isinstance(result, Exception):
                        progress.write(f"line {number} is left out: {result}", sys.stderr)
                        bad += 1
                    else:
                        vector = result.astype(float).round(7).tolist()
                        print(json.dumps({"line": number, "embedding": vector}))
                    progress.update()
    return f"lines left out: {bad}" if bad else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as utf-16; default UTF-8")
    arguments = parser.parse_args()
    try:
        with open(arguments.file, encoding=arguments.encoding, errors="replace") as text:
            sys.exit(trio.run(main, text))
    except (OSError, LookupError, UnicodeError) as error:
        sys.exit(f"{parser.prog}: {error}")
