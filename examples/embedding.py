"""Text in, one vector out: the steps before and after MiniLM, which several examples share."""

import functools

import anyio
import numpy as np
from tokenizers import Tokenizer

import asyncinfer
from examples.real_models import minilm

MAX_TOKENS = 512
# A token whose attention mask is 0 is ignored, so texts of different lengths may share a call.
PADDING = asyncinfer.Batching(pad={"sequence_length": 0})


@functools.cache
def tokenizer():
    return Tokenizer.from_file(minilm("tokenizer.json")).compile()


def tokenise(text):
    """MiniLM's inputs for one text. Raises ValueError if it is too long."""
    # Left to itself, this tokenizer pads or cuts every text to 128 tokens.
    ids = np.array([tokenizer().encode(text, padding=None, truncation=None).ids], np.int64)
    if ids.size > MAX_TOKENS:
        raise ValueError(f"the text has {ids.size} tokens, and MiniLM reads at most {MAX_TOKENS}")
    mask, types = np.ones_like(ids), np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def pool(outputs):
    """The mean of the tokens' vectors, scaled to length one. Any padding is gone by now."""
    mean = outputs["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def fetch():
    """Download MiniLM and its tokenizer, the first time, with a progress bar."""
    tokenizer()
    return minilm()


async def load_minilm(runtime, **options):
    path = await anyio.to_thread.run_sync(fetch)
    return await runtime.load(path, name="minilm", batching=PADDING, **options)
