"""The advantages over the peer as a bar chart."""

import math

WIDTH, ROW, TOP, PARITY, OCTAVE = 760, 18, 50, 400, 70
TITLE = "How many times better vmm is than the peer (a logarithmic scale, cut off at 16)"


def chart(advantages: dict[str, float], host: str) -> str:
    """An SVG picture. The scale is logarithmic, so that twice as good and twice as bad look alike."""
    bottom = TOP + ROW * len(advantages)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 10}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="18" font-weight="bold">{TITLE}</text>',
        f'<text x="10" y="35">{host}</text>',
    ]
    for row, (figure, advantage) in enumerate(advantages.items()):
        y, length = TOP + ROW * row, round(OCTAVE * max(-2, min(4, math.log2(advantage))))
        parts += [
            f'<text x="10" y="{y + 12}">{figure}</text>',
            f'<rect x="{PARITY + min(length, 0)}" y="{y + 2}" width="{abs(length)}" height="{ROW - 5}"'
            f' fill="{"#2a7ab0" if advantage >= 1 else "#d06020"}"/>',
            f'<text x="{PARITY + max(length, 0) + 5}" y="{y + 12}">{advantage:.2f}</text>',
        ]
    return "\n".join([*parts, f'<path d="M{PARITY} {TOP}V{bottom}" stroke="black"/>', "</svg>", ""])
