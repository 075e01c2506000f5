"""Draw a directed graph as SVG, in layers from top to bottom."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_LETTER, _HEIGHT, _ROW, _GAP = 8.5, 44, 96, 28


@dataclass(frozen=True)
class Box:
    """A node. Its parents are places in the list of boxes."""

    title: str
    caption: str
    is_round: bool
    parents: tuple[int, ...]

    @property
    def width(self) -> float:
        return _LETTER * max(len(one_line(self.title)), 0.8 * len(one_line(self.caption))) + 32


def one_line(text: str) -> str:
    """The text, with line breaks and control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def draw(boxes: Sequence[Box]) -> str:
    """An edge to an earlier box, which a loop makes, is dashed."""
    layers = _layers(boxes)
    widths = [sum(boxes[i].width + _GAP for i in layer) for layer in layers]
    width, centres = max(widths) + 4 * _GAP, {}
    for depth, layer in enumerate(layers):
        left = (width - widths[depth] + _GAP) / 2
        for place in layer:
            centres[place] = left + boxes[place].width / 2, _HEIGHT + depth * _ROW
            left += boxes[place].width + _GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" '
        f'height="{2 * _HEIGHT + (len(layers) - 1) * _ROW}" font-family="monospace" '
        'text-anchor="middle"><rect width="100%" height="100%" fill="white"/>',
        '<marker id="tip" markerWidth="9" markerHeight="8" refX="9" refY="4" orient="auto">'
        '<path d="M0 0L9 4L0 8z"/></marker>',
    ]
    for place, box in enumerate(boxes):
        parts += [_edge(centres[p], centres[place], boxes[p], box) for p in box.parents]
    parts += [_box(box, *centres[place]) for place, box in enumerate(boxes)]
    return "\n".join([*parts, "</svg>\n"])


def _layers(boxes: Sequence[Box]) -> list[list[int]]:
    """The places of the boxes in each layer. A box sits just above its highest child."""
    depths: list[int] = []
    children: list[list[int]] = [[] for _ in boxes]
    for place, box in enumerate(boxes):
        earlier = [parent for parent in box.parents if parent < place]
        depths.append(1 + max((depths[parent] for parent in earlier), default=-1))
        for parent in earlier:
            children[parent].append(place)
    for place in reversed(range(len(boxes))):
        depths[place] = min((depths[i] for i in children[place]), default=depths[place] + 1) - 1
    layers: list[list[int]] = [[] for _ in range(max(depths) + 1)]
    for place, depth in enumerate(depths):
        layers[depth].append(place)
    return layers


def _edge(start: tuple[float, int], end: tuple[float, int], parent: Box, child: Box) -> str:
    (x0, y0), (x1, y1), style = start, end, 'fill="none" stroke="black" marker-end="url(#tip)"'
    if y1 - y0 == _ROW:
        return f'<path d="M{x0:.0f} {y0 + _HEIGHT // 2}L{x1:.0f} {y1 - _HEIGHT // 2}" {style}/>'
    x0, x1 = x0 + parent.width / 2, x1 + child.width / 2  # around the layers between
    bulge, dashes = max(x0, x1) + 2 * _GAP, ' stroke-dasharray="4"' * (y1 <= y0)
    curve = f"M{x0:.0f} {y0 + 6}C{bulge:.0f} {y0 + 24} {bulge:.0f} {y1 - 24} {x1:.0f} {y1 - 6}"
    return f'<path d="{curve}" {style}{dashes}/>'


def _box(box: Box, x: float, y: int) -> str:
    return (
        f'<rect x="{x - box.width / 2:.0f}" y="{y - _HEIGHT // 2}" width="{box.width:.0f}" '
        f'height="{_HEIGHT}" rx="{_HEIGHT // 2 * box.is_round}" fill="#eef3f8" stroke="black"/>'
        f'<text x="{x:.0f}" y="{y - 3}" font-size="14">{escape(one_line(box.title))}</text>'
        f'<text x="{x:.0f}" y="{y + 13}" font-size="11">{escape(one_line(box.caption))}</text>'
    )
