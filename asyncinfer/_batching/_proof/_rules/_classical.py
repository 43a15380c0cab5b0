"""Classical machine learning (`ai.onnx.ml`), on a matrix with a row for each sample."""

from .._node import ANY, ML, Node, Result, rule
from .._sizes import ROWS, Size, product, some_length
from .._values import UNKNOWN, MapList, Tensor, common_outer, same_rows, tensor
from .._verdict import Refusal
from ._shapes import regroup


def _samples(x: Tensor, *columns: Size) -> Tensor:
    """A result with a row for each sample of `x`."""
    if x.rank != 2:
        raise Refusal("keeps rows apart only in a matrix: a vector is one sample's features")
    x.expect_rows(0)
    return x.with_shape((x.shape[0], *columns))


@rule("TreeEnsembleClassifier", domain=ML)
def tree_classifier(node: Node) -> Result:
    classes = node.get("classlabels_int64s") or node.get("classlabels_strings")
    return [_samples(node[0]), _samples(node[0], len(classes))]


@rule("LinearClassifier SVMClassifier", domain=ML)
def classifier(node: Node) -> Result:
    # The number of scores follows other conventions for a single hyperplane, and for an SVM.
    planes = len(node.get("intercepts", ()))
    return [_samples(node[0]), _samples(node[0], planes if planes > 1 else some_length())]


@rule("TreeEnsemble TreeEnsembleRegressor", domain=ML)
def tree_regressor(node: Node) -> Result:
    return _samples(node[0], node.get("n_targets") or some_length())


@rule("LinearRegressor SVMRegressor", domain=ML)
def regressor(node: Node) -> Result:
    return _samples(node[0], node.get("targets", 1))


@rule("Normalizer", domain=ML)
def normalizer(node: Node) -> Result:
    return _samples(node[0], node[0].shape[-1])


@rule("Scaler Imputer", domain=ML)
def per_feature(node: Node) -> Result:
    x = node[0]
    settings = ("offset", "scale", "imputed_value_floats", "imputed_value_int64s")
    if all(len(node.get(name, ())) <= 1 for name in settings):
        return x.data()
    return _samples(x, x.shape[-1])


@rule("OneHotEncoder", domain=ML)
def one_hot_encoder(node: Node) -> Result:
    categories = node.get("cats_int64s") or node.get("cats_strings")
    return node[0].with_shape((*node[0].shape, len(categories)))


@rule("FeatureVectorizer", domain=ML, rows=ANY)
def feature_vectorizer(node: Node) -> Result:
    same_rows(*((part, 0) for part in node.tensors()))
    return _samples(node[0], sum(node.get("inputdimensions")))


@rule("TfIdfVectorizer")
def count_ngrams(node: Node) -> Result:
    return _samples(node[0], some_length())


@rule("ArrayFeatureExtractor", domain=ML, rows=(0, 1))
def array_feature_extractor(node: Node) -> Result:
    data, indices = node[0], node[1]
    data.along(-1)
    flat = regroup(indices, (product(indices.shape),))
    return tensor((*(data.shape[:-1] or (1,)), *flat.shape), common_outer([data, flat]))


@rule("ZipMap", domain=ML)
def zip_map(node: Node) -> Result:
    if node[0].shared:
        return UNKNOWN
    if _samples(node[0]).shape != (ROWS,):
        raise Refusal("makes several maps for each row")
    return MapList()
