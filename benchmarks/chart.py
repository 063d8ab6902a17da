"""A chart of grouped bars, as SVG."""

from collections.abc import Mapping
from html import escape

COLORS = {"Instep": "#1f6feb", "eager": "#6e7781", "torch.compile": "#afb8c1"}
MARGIN, LEFT, TOP, LONGEST, BAR, GAP = 20, 110, 60, 480, 12, 9


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{color}"/>'


def bars(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Each group has a bar for some of the names in COLORS."""
    scale = LONGEST / max(value for group in groups.values() for value in group.values())
    shapes = [text(MARGIN, 22, title, 'font-size="14" font-weight="bold"')]
    x = LEFT
    for name, color in COLORS.items():
        if any(name in group for group in groups.values()):
            shapes += [box(x, 35, 10, 10, color), text(x + 14, 44, name)]
            x += 34 + 6 * len(name)
    y = TOP
    for label, group in groups.items():
        shapes.append(text(LEFT - 8, y + BAR * len(group) / 2 + 4, label, 'text-anchor="end"'))
        for name, value in group.items():
            shapes.append(box(LEFT, y, value * scale, BAR - 1, COLORS[name]))
            shapes.append(
                text(LEFT + value * scale + 4, y + BAR - 2, f"{value:.2f}", 'font-size="10"')
            )
            y += BAR
        y += GAP
    width, height = max(LEFT + LONGEST + 2 * MARGIN, 9 * len(title)), y + GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">'
    )
    return "\n".join([opening, box(0, 0, width, height, "white"), *shapes, "</svg>\n"])
