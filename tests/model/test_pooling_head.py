import re

import numpy as np

from examples import pooling_head
from tests.model.helpers import close, run
from tests.models import minilm, tokens


async def test_the_joined_model_pools_and_is_still_batched(capsys):
    model = pooling_head.sentence_model()
    inputs = tokens(np.random.default_rng(0), 8, rows=2)
    inputs["attention_mask"][1, 5:] = 0
    hidden = run(minilm(), **inputs)["last_hidden_state"]
    means = np.stack([hidden[0].mean(0), hidden[1, :5].mean(0)])
    close(run(model, **inputs)["embedding"], means / np.linalg.norm(means, axis=1, keepdims=True))

    await pooling_head.main(model)
    counts, _, best, *_ = capsys.readouterr().out.splitlines()
    requests, calls = map(int, re.findall(r"\d+", counts))
    assert calls < requests == 200
    assert "dough" in best
