import numpy as np
from PIL import ExifTags, Image

import asyncinfer
from examples.ocr import load_ocr
from tests.examples.commands import run_example
from tests.examples.pages import LINES, draw_page


async def test_known_text_is_read_back_in_order():
    tilted = Image.fromarray(draw_page()).rotate(4, Image.BICUBIC, expand=True, fillcolor="white")
    pages = [draw_page(), draw_page(upside_down=[1, 3]), np.asarray(tilted), draw_page([])]
    async with asyncinfer.open_runtime() as runtime:
        ocr = await load_ocr(runtime)
        async with ocr.map(pages) as results:
            assert [lines async for lines in results] == [LINES, LINES, LINES, []]


def test_pictures_as_they_are_really_saved_read_alike_and_a_bad_one_stops_nothing(tmp_path):
    lines = LINES[:2]
    page = draw_page(lines)
    Image.fromarray(page).convert("P").save(tmp_path / "palette.gif")
    ink = np.dstack([np.zeros_like(page), 255 - page[..., 0]])
    Image.fromarray(ink).save(tmp_path / "transparent.png")
    Image.fromarray(page[..., 0].astype(np.uint16) * 200 + 9000).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(page)).save(tmp_path / "phone.jpg", exif=exif, quality=90)
    pictures = sorted(tmp_path.iterdir())
    (tmp_path / "notes.png").write_text("not a picture")

    done = run_example("ocr", tmp_path / "notes.png", *pictures, status=1)
    assert done.stdout.splitlines() == [line for p in pictures for line in [f"== {p}", *lines]]
    assert "notes.png: cannot identify image file" in done.stderr
