"""A grouped bar chart, as SVG."""

from collections.abc import Mapping
from html import escape

COLORS = {
    "Instep": "#1f6feb",
    "Instep, torch.compile": "#0a3069",
    "eager": "#6e7781",
    "torch.compile": "#afb8c1",
    "JAX": "#d4a72c",
    "torch_xla": "#c297ff",
}
MARGIN, TOP, FLOOR, BAR, GAP = 20, 70, 230, 26, 28


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{color}"/>'


def bars(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Each group has a bar for some of the names in COLORS."""
    scale = (FLOOR - TOP) / max(value for group in groups.values() for value in group.values())
    shapes = [text(MARGIN, 22, title, 'font-size="15" font-weight="bold"')]
    legend = MARGIN
    for name, color in COLORS.items():
        if any(name in group for group in groups.values()):
            shapes += [box(legend, 35, 10, 10, color), text(legend + 14, 44, name)]
            legend += 34 + 6 * len(name)
    x = MARGIN
    for label, group in groups.items():
        shapes.append(text(x + BAR * len(group) / 2, FLOOR + 18, label, 'text-anchor="middle"'))
        for name, value in group.items():
            top = round(FLOOR - value * scale)
            shapes.append(box(x, top, BAR - 2, FLOOR - top, COLORS[name]))
            style = 'text-anchor="middle" font-size="10"'
            shapes.append(text(x + BAR / 2 - 1, top - 4, f"{value:.2f}", style))
            x += BAR
        x += GAP
    width, height = max(x - GAP + MARGIN, legend, 9 * len(title)), FLOOR + 30
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">'
    )
    return "\n".join([opening, box(0, 0, width, height, "white"), *shapes, "</svg>\n"])
