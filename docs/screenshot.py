"""Runs the demo in a pseudo-terminal and draws its screen as docs/screen.svg.

python -m docs.screenshot
"""

import os
import tempfile
from html import escape
from itertools import groupby
from pathlib import Path

from tests.support import Terminal

COLUMNS, LINES = 132, 27
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 18, 10
PAPER, INK = "#16191f", "#d8dee9"
COLOURS = {
    "red": "#f2545b", "green": "#8fce72", "blue": "#3b6fd4", "magenta": "#c792ea",
    "cyan": "#5fc9d8", "brown": "#e5c07b", "black": PAPER, "brightblack": "#7d8799",
}  # fmt: skip
BLOCKS = "▁▂▃▄▅▆▇█"


def elements(screen):
    for row in range(LINES):
        y = MARGIN + row * CELL_HEIGHT
        cells = [(column, screen.buffer[row][column]) for column in range(COLUMNS)]
        for _, group in groupby(cells, lambda item: item[1][1:]):
            run = list(group)
            start, style = run[0]
            ink, paper = COLOURS.get(style.fg, INK), COLOURS.get(style.bg, PAPER)
            ink, paper = (paper, ink) if style.reverse else (ink, paper)
            if paper != PAPER:
                yield rectangle(start, len(run), y, CELL_HEIGHT, paper)
            if style.underscore:
                yield rectangle(start, len(run), y + CELL_HEIGHT - 2, 0.7, ink)
            letters = [(k, cell.data) for k, cell in run if cell.data not in " " + BLOCKS]
            if letters:
                xs = " ".join(f"{MARGIN + k * CELL_WIDTH:.1f}" for k, _ in letters)
                weight = ' font-weight="bold"' * style.bold
                text = escape("".join(letter for _, letter in letters))
                yield f'<text x="{xs}" y="{y + 13}" fill="{ink}"{weight}>{text}</text>'
            for k, cell in run:
                if cell.data in BLOCKS:
                    height = CELL_HEIGHT * (BLOCKS.index(cell.data) + 1) / 8
                    yield rectangle(k, 1, y + CELL_HEIGHT - height, height, ink)


def rectangle(column, count, y, height, colour):
    x, width = MARGIN + column * CELL_WIDTH, count * CELL_WIDTH
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_STATE_HOME"] = os.environ["XDG_CONFIG_HOME"] = home
        with Terminal("-m", "graphdbg", "demo", columns=COLUMNS, lines=LINES) as terminal:
            terminal.expect("run-start")
            terminal.enter("run -f has_inf_or_nan", "filter hit")
            terminal.press("ni -t Discrim/add_2")
            terminal.expect("graphdbg> ni -t Discrim/add_2")
            body = "\n".join(elements(terminal.screen))
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, LINES * CELL_HEIGHT + 2 * MARGIN
    Path(__file__).with_name("screen.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" '
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14">\n'
        f'<rect width="100%" height="100%" rx="6" fill="{PAPER}"/>\n{body}\n</svg>\n',
        "utf-8",
    )


if __name__ == "__main__":
    main()
