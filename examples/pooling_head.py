"""Builds a pooling and normalising head, joins it onto MiniLM, and serves the result.

MiniLM gives a vector for each token. With the head in the model, it gives one for each sentence,
and concurrent requests still share engine calls. Run: python -m examples.pooling_head
"""

import numpy as np
import trio
from tokenizers import Tokenizer

import asyncinfer
from examples.real_models import minilm

QUERY = "How do I bake bread?"
SENTENCES = [
    "Knead the dough and leave it to rise.",
    "The night train leaves at eleven.",
    "Cats sleep for most of the day.",
    "Interest rates fell again this spring.",
]


def pooling_head():
    """The mean of the real tokens' vectors, scaled to length one."""
    builder = asyncinfer.ModelBuilder(name="pooling")
    hidden = builder.input("hidden", np.float32, ["batch", "tokens", 384])
    mask = builder.input("mask", np.int64, ["batch", "tokens"])
    weights = builder.op("Unsqueeze", builder.op("CastLike", mask, hidden), builder.constant([2]))
    masked = builder.op("Mul", hidden, weights)
    # The sum points the same way as the mean, and the length is about to go.
    total = builder.op("ReduceSum", masked, builder.constant([1]), keepdims=False)
    builder.output("embedding", builder.op("LpNormalization", total, axis=1))
    return builder.build()


def sentence_model():
    # Linking from an input shares it: the head reads the same mask as MiniLM.
    links = {"last_hidden_state": "hidden", "attention_mask": "mask"}
    return asyncinfer.Model.load(minilm()).join(pooling_head(), links)


async def main(model):
    settings = Tokenizer.from_file(str(minilm("tokenizer.json")))
    settings.padding = None
    tokenizer = settings.compile()
    embeddings = {}

    async def embed(sentence):
        ids = np.array([tokenizer.encode(sentence).ids])
        mask, types = np.ones_like(ids), np.zeros_like(ids)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        embeddings[sentence] = (await graph.run(inputs))["embedding"][0]

    async with asyncinfer.open_runtime() as runtime:
        graph = await runtime.load(model, batching=asyncinfer.Batching(pad={"sequence_length": 0}))
        async with trio.open_nursery() as nursery:
            for sentence in [QUERY, *SENTENCES] * 40:
                nursery.start_soon(embed, sentence)
        statistics = graph.statistics()
        print(f"{statistics.completed} requests in {statistics.engine_calls} engine calls")

    print(QUERY)
    scores = {sentence: embeddings[sentence] @ embeddings[QUERY] for sentence in SENTENCES}
    for sentence in sorted(scores, key=scores.get, reverse=True):
        print(f"  {scores[sentence]:5.2f}  {sentence}")


if __name__ == "__main__":
    joined = sentence_model()
    print(joined)
    trio.run(main, joined)
