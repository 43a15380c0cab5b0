import cv2
import numpy as np
import pytest
from PIL import Image

from examples import double_buffering
from examples.real_models import ppocr
from tests.examples.commands import run_example
from tests.examples.pages import draw_page


def test_each_run_sees_its_own_frame():
    lines = run_example("double_buffering").stdout.splitlines()
    positions = [int(line.split()[-1]) for line in lines]
    assert len(positions) == double_buffering.FRAMES
    np.testing.assert_allclose(np.diff(positions), double_buffering.PIXELS_A_FRAME, atol=5)


async def test_a_failing_camera_ends_the_program_with_its_error(monkeypatch):
    def unplugged(number, buffer):
        raise OSError("no camera")

    monkeypatch.setattr(double_buffering, "capture", unplugged)
    with pytest.RaisesGroup(pytest.RaisesExc(OSError, match="no camera")):
        await double_buffering.main(ppocr("detect"))


def test_the_diamond_finds_the_edges_that_opencv_does(tmp_path):
    page = draw_page()
    Image.fromarray(page).save(tmp_path / "page.png")
    run_example("diamond", tmp_path / "page.png", tmp_path / "edges.png")

    blurred = cv2.GaussianBlur(page[..., 0].astype(np.float32), (3, 3), 0)
    across, down = cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)
    with Image.open(tmp_path / "edges.png") as edges:
        np.testing.assert_allclose(np.asarray(edges), np.hypot(across, down) / 4, atol=0.51)
