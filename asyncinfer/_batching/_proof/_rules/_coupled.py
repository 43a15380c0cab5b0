"""Operators that never keep rows apart. They are listed to say why, and to let shared values by."""

from .._node import ANY, MICROSOFT, ML, Node, Result, rule
from .._verdict import Refusal


@rule(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial",
    rows=ANY,
    deterministic=False,
)
def random(node: Node) -> Result:
    raise Refusal("draws random numbers, which differ between a batch and a run alone")


@rule("DynamicQuantizeLinear")
@rule("DynamicQuantizeMatMul DynamicQuantizeLSTM", domain=MICROSOFT, rows=ANY)
def dynamic_quantization(node: Node) -> Result:
    raise Refusal("takes its quantisation scale from all rows at once")


@rule("NonZero Unique Compress NonMaxSuppression StringNormalizer StringSplit", rows=ANY)
def data_dependent_size(node: Node) -> Result:
    raise Refusal("has an output whose size depends on the data of all rows")


@rule("EyeLike RoiAlign MaxRoiPool MaxUnpool", rows=ANY)
def numbered_rows(node: Node) -> Result:
    raise Refusal("depends on each row's place in the batch")


@rule(
    """HannWindow HammingWindow BlackmanWindow MelWeightMatrix ImageDecoder CenterCropPad Col2Im
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss Optional OptionalGetElement
    OptionalHasElement""",
    rows=ANY,
)
@rule("CastMap DictVectorizer", domain=ML, rows=ANY)
def not_followed(node: Node) -> Result:
    raise Refusal("is an operator that the proof cannot follow rows through")
