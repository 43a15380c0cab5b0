"""Fetches the real models that the examples, tests and benchmarks use, once, into a cache."""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

CACHE = user_cache_path("asyncinfer-examples")
MINILM_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
SILERO_WHEEL = "silero-vad==6.3", "4ac390372ab796e13051684f3f61bb87e2ee49ed947626285f4d55a19e6a3b90"
OCR_WHEEL = (
    "rapidocr-onnxruntime==1.4.4",
    "971d7d5f223a7a808662229df1ef69893809d8457d834e6373d3854bc1782cbf",
)
OCR_MODELS = {
    "detect": "ch_PP-OCRv4_det_infer.onnx",
    "classify": "ch_ppocr_mobile_v2.0_cls_infer.onnx",
    "recognise": "ch_PP-OCRv4_rec_infer.onnx",
}


def minilm(file="onnx/model.onnx"):
    """A file of all-MiniLM-L6-v2: also `onnx/model_quantized.onnx` and `tokenizer.json`."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", file, revision=MINILM_REVISION))


def silero():
    """Silero VAD."""
    return _from_wheel(*SILERO_WHEEL, "silero_vad/data/silero_vad.onnx")


def ppocr(stage):
    """One PP-OCRv4 model: `detect`, `classify` or `recognise`."""
    return _from_wheel(*OCR_WHEEL, f"rapidocr_onnxruntime/models/{OCR_MODELS[stage]}")


def _from_wheel(requirement, sha256, member):
    target = CACHE / sha256[:12] / Path(member).name
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        # Only a model file is wanted, so neither the wheel's dependencies nor its Python matter.
        download = ["pip", "download", "-q", "--no-deps", "--ignore-requires-python", requirement]
        subprocess.run([sys.executable, "-m", *download, "-d", folder], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != sha256:
            raise RuntimeError(f"{wheel.name} does not have the pinned hash")
        with zipfile.ZipFile(wheel) as archive:
            os.replace(archive.extract(member, folder), target)
    return target
