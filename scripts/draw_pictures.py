"""Draw the built-in documents and charts. Their words and figures are model-written, and made up.

python scripts/draw_pictures.py qexport/data/corpus
"""

import math
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ("#1f77b4", "#e6550d", "#31a354", "#756bb1", "#e7ba52", "#d6336c")
Pen = ImageDraw.ImageDraw


def _write(pen: Pen, x: float, y: float, text: str, size: int, colour: str = "black") -> None:
    pen.text((x, y), text, colour, ImageFont.load_default(size), spacing=size // 2)


def _page(title: str, text: str, ink: str = "black") -> Callable[[Pen], None]:
    def draw(pen: Pen) -> None:
        _write(pen, 40, 36, title, 40, ink)
        pen.line((40, 96, 600, 96), ink, 2)
        _write(pen, 40, 120, text, 25, ink)

    return draw


def _table(title: str, rows: Sequence[Sequence[str]]) -> Callable[[Pen], None]:
    def draw(pen: Pen) -> None:
        _write(pen, 40, 24, title, 36)
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                x, y = 40 + 186 * column, 90 + 60 * number
                pen.rectangle((x, y, x + 186, y + 60), "white" if number else "#dde4ee", "grey")
                _write(pen, x + 12, y + 14, cell, 26)

    return draw


def _bars(title: str, values: dict[str, int]) -> Callable[[Pen], None]:
    def draw(pen: Pen) -> None:
        _write(pen, 40, 20, title, 34)
        pen.line((50, 80, 50, 420, 610, 420), "black", 2)
        for number, (name, value) in enumerate(values.items()):
            x, top = 80 + 130 * number, 420 - 300 * value / max(values.values())
            pen.rectangle((x, top, x + 90, 420), _COLOURS[number])
            _write(pen, x + 24, top - 32, str(value), 24)
            _write(pen, x, 430, name, 24)

    return draw


def _lines(pen: Pen) -> None:
    _write(pen, 40, 20, "River level by week", 34)
    chance = random.Random(0)
    for y in range(100, 421, 80):
        pen.line((60, y, 610, y), "#cccccc")
        _write(pen, 20, y - 12, str((420 - y) // 80), 22)
    for number, colour in enumerate(_COLOURS[:2]):
        heights = (260 + 90 * math.sin(n / 2 + 2 * number) + chance.gauss(0, 14) for n in range(12))
        pen.line([(60 + 50 * n, y) for n, y in enumerate(heights)], colour, 4)
        _write(pen, 200 + 160 * number, 436, ("North", "South")[number], 24, colour)


def _pie(pen: Pen) -> None:
    _write(pen, 40, 20, "How the pupils travel", 34)
    start = 0.0
    for number, (name, share) in enumerate({"Bus": 45, "Walk": 30, "Bicycle": 25}.items()):
        pen.pieslice((40, 90, 400, 450), start, start := start + 3.6 * share, _COLOURS[number])
        _write(pen, 430, 180 + 56 * number, f"{name} {share}%", 30, _COLOURS[number])


def _shapes(pen: Pen) -> None:
    pen.ellipse((50, 140, 230, 320), "red")
    pen.rectangle((260, 150, 420, 310), "blue")
    pen.polygon([(450, 310), (530, 150), (610, 310)], "green")


PICTURES: dict[str, tuple[str, Callable[[Pen], None]]] = {
    "calibration-letter": (
        "#fdfbf3",
        _page(
            "Notice to all tenants",
            "The water will be off on Tuesday 14 May,\nfrom 9:00 until about 13:30, while the\n"
            "pump in the cellar is replaced.\n\nPlease fill a kettle the night before.\n"
            "The lift will run as usual.",
        ),
    ),
    "calibration-code": (
        "#1e1e2e",
        _page(
            "totals.py",
            "def total(prices, tax=0.2):\n    net = sum(prices)\n    return net + net * tax"
            "\n\n>>> total([4.50, 12.00])\n19.8",
            "#a6e3a1",
        ),
    ),
    "calibration-table": (
        "white",
        _table(
            "Ferry times",
            [
                ("From", "Leaves", "Arrives"),
                ("Harbour", "08:15", "09:05"),
                ("Island", "11:40", "12:30"),
            ],
        ),
    ),
    "calibration-lines": ("white", _lines),
    "calibration-pie": ("#f4f4f4", _pie),
    "calibration-shapes": ("white", _shapes),
    "evaluation-receipt": (
        "#f1eee6",
        _page(
            "CORNER BAKERY",
            "2 x Rye loaf ........ 7.80\n1 x Apple tart ...... 3.25\n3 x Coffee .......... 8.40\n\n"
            "TOTAL .............. 19.45\n\nThank you, and come again!",
        ),
    ),
    "evaluation-bars": (
        "white",
        _bars("Books lent each season", {"Spring": 42, "Summer": 18, "Autumn": 55, "Winter": 71}),
    ),
    "evaluation-sign": ("#0b6b3a", _page("EXIT 12", "Airport  3 km\nOld Town  11 km", "white")),
}

if __name__ == "__main__":
    for name, (paper, draw) in PICTURES.items():
        picture = Image.new("RGB", (640, 480), paper)
        draw(ImageDraw.Draw(picture))
        picture.save(Path(sys.argv[1], f"{name}.png"), optimize=True)
