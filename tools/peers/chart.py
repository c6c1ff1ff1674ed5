"""Draws the performance page's chart."""

import math

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 860, 380, 56, 670, 40, 340
COLOURS = ["#0b5cad", "#5aa2e8", "#b3243b", "#c2571a", "#8a6d00", "#7a4fb5", "#3d7f4f"]


def size_text(size_bytes: int) -> str:
    power = (size_bytes.bit_length() - 1) // 10
    return f"{size_bytes >> 10 * power} {['B', 'KiB', 'MiB'][power]}"


def speed_chart(times_us: dict[str, dict[int, float]]) -> str:
    """Returns an SVG of each contender's bandwidth by size. The first two are ours, and get thicker lines."""
    speeds = {
        name: {size: size / us / 1e3 for size, us in times.items() if size >= 256} for name, times in times_us.items()
    }
    sizes = list(next(iter(speeds.values())))
    most = max(speed for one in speeds.values() for speed in one.values())
    tick = next(step for step in (1, 2, 5, 10, 20, 50, 100, 1000) if most <= 6 * step)
    ticks = math.ceil(most / tick)

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * sizes.index(size) / (len(sizes) - 1)

    def y(speed: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * speed / (ticks * tick)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        f'<text x="{LEFT}" y="22" font-size="15">Allreduce on 2 ranks of one host, in GB/s. Higher is better.</text>',
    ]
    for speed in range(0, ticks * tick + 1, tick):
        parts.append(f'<path d="M{LEFT} {y(speed):.1f}H{RIGHT}" stroke="#e2e6eb"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(speed) + 4:.1f}" text-anchor="end">{speed}</text>')
    parts += [
        f'<text x="{x(size):.1f}" y="{BOTTOM + 20}" text-anchor="middle">{size_text(size)}</text>' for size in sizes
    ]
    for index, ((name, one), colour) in enumerate(zip(speeds.items(), COLOURS, strict=False)):
        style = f'fill="none" stroke="{colour}" stroke-width="{3 if index < 2 else 1.5}"'
        points = " ".join(f"{x(size):.1f},{y(speed):.1f}" for size, speed in one.items())
        level = TOP + 10 + 22 * index
        parts.append(f'<polyline points="{points}" {style}/><path d="M{RIGHT + 20} {level}h24" {style}/>')
        parts.append(f'<text x="{RIGHT + 52}" y="{level + 4}">{name}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg {frame} fill="#1c2430">', *parts, "</svg>\n"])
