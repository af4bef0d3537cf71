"""The procedural objects. Each stands on z = 0 with its front at y = 0; 0 is closed, and positive values open."""

from collections.abc import Callable, Sequence

import numpy as np

from treadle.recipes.famos.geometry import Articulated
from treadle.recipes.famos.workshop import Span, Workshop, X, Y, Z, about, divide

PANEL = 0.02
Front = Callable[[Workshop, Span, Span, float], None]
"""Fills the opening (x, z) of a body of some depth."""


def _knob(shop: Workshop, x: float, z: float, part: int, width: float = 0.035) -> None:
    shop.box(about(x, width), (-PANEL - 0.03, -PANEL), about(z, 0.03), part)


def _door(shop: Workshop, x: Span, z: Span, side: str) -> None:
    across, up = sum(x) / 2, sum(z) / 2
    axis, (hinge_x, hinge_z), knob = {
        "left": ((0, 0, -1), (x[0], up), (x[1] - 0.05, up)),
        "right": ((0, 0, 1), (x[1], up), (x[0] + 0.05, up)),
        "top": ((-1, 0, 0), (across, z[1]), (across, z[0] + 0.05)),
        "bottom": ((1, 0, 0), (across, z[0]), (across, z[1] - 0.05)),
    }[side]
    part = shop.hinge(axis, (hinge_x, -PANEL, hinge_z))
    shop.box(x, (-PANEL, 0), z, part)
    _knob(shop, *knob, part, 0.035 if side in ("left", "right") else 0.6 * (x[1] - x[0]))


def _cupboard(shop: Workshop, x: Span, z: Span, depth: float) -> None:
    for _, top in divide(z, shop.count(1, 3), shop.rng)[:-1]:
        shop.box(x, (0.03, depth), about(top, 0.016))
    flap = x[1] - x[0] > z[1] - z[0] and shop.chance(0.5)
    _door(shop, x, z, (("top", "bottom") if flap else ("left", "right"))[shop.count(0, 1)])


def _drawers(shop: Workshop, x: Span, z: Span, depth: float, most: int = 4) -> None:
    length = depth * shop.between(0.35, 0.55)
    for low, high in divide(z, shop.count(1, most), shop.rng, gap=0.012):
        part = shop.slide((0, -1, 0), (sum(x) / 2, 0, (low + high) / 2), length)
        shop.box(x, (-PANEL, 0), (low, high), part)
        shop.shell((x[0] + 0.01, x[1] - 0.01), (0, length), (low + 0.01, high - 0.02), 0.012, "front top", part)
        _knob(shop, sum(x) / 2, (low + high) / 2, part)


def _carcass(shop: Workshop) -> tuple[Span, Span, float, float]:
    """A cabinet's body. Returns its opening (x, z), its depth and its wall."""
    width, depth, height = shop.between(0.55, 1.5), shop.between(0.38, 0.85), shop.between(0.55, 1.45)
    wall = shop.between(0.016, 0.028)
    shop.shell((0, width), (0, depth), (0, height), wall, "front")
    return (wall, width - wall), (wall, height - wall), depth, wall


def _cabinet(shop: Workshop, fronts: Sequence[Front]) -> None:
    x, z, depth, wall = _carcass(shop)
    for bay, index in zip(divide(x, len(fronts), shop.rng, wall), shop.rng.permutation(len(fronts)), strict=True):
        shop.box((bay[1], bay[1] + wall), (0, depth), z)
        fronts[index](shop, bay, z, depth)


def _legs(shop: Workshop, width: float, depth: float, z: Span, size: float) -> None:
    for x in ((0, size), (width - size, width)):
        for y in ((0, size), (depth - size, depth)):
            shop.box(x, y, z)


def hinged_cabinet(shop: Workshop) -> None:
    _cabinet(shop, [_cupboard] * shop.count(1, 3))


def drawer_cabinet(shop: Workshop) -> None:
    _cabinet(shop, [_drawers] * shop.count(1, 3))


def combo_cabinet(shop: Workshop) -> None:
    _cabinet(shop, [_cupboard, _drawers])


def triple_cabinet(shop: Workshop) -> None:
    _cabinet(shop, [_cupboard, _drawers, _cupboard if shop.chance(0.5) else _drawers])


def stacked_cabinet(shop: Workshop) -> None:
    x, z, depth, wall = _carcass(shop)
    shelf = about(z[1] * shop.between(0.5, 0.75), wall)
    shop.box(x, (0, depth), shelf)
    _drawers(shop, x, (shelf[1], z[1]), depth, most=2)
    for bay in divide(x, shop.count(1, 2), shop.rng, 0.01):
        _cupboard(shop, bay, (z[0], shelf[0]), depth)


def door(shop: Workshop) -> None:
    sides = ("left", "right") if shop.chance(0.3) else (("left", "right")[shop.count(0, 1)],)
    width, height, jamb = len(sides) * shop.between(0.65, 1.0), shop.between(1.8, 2.2), shop.between(0.06, 0.16)
    shop.shell((-jamb, width + jamb), (0, shop.between(0.08, 0.2)), (0, height + jamb), jamb, "front back bottom")
    for leaf, side in zip(divide((0, width), len(sides), shop.rng, 0.01), sides, strict=True):
        _door(shop, leaf, (0.01, height), side)


def table(shop: Workshop) -> None:
    width, depth, height = shop.between(0.8, 1.6), shop.between(0.5, 0.85), shop.between(0.6, 0.85)
    apron, leg = (height - shop.between(0.14, 0.24), height), shop.between(0.04, 0.08)
    shop.box((-0.03, width + 0.03), (-0.03, depth + 0.03), (height, height + 0.03))
    shop.shell((0, width), (0, depth), apron, 0.02, "front top")
    _legs(shop, width, depth, (0, height), leg)
    for bay in divide((leg, width - leg), shop.count(1, 3), shop.rng, 0.02):
        _drawers(shop, bay, (apron[0] + 0.02, height - 0.01), depth, most=1)


def box(shop: Workshop) -> None:
    width, depth, height = shop.between(0.5, 1.0), shop.between(0.35, 0.8), shop.between(0.2, 0.6)
    shop.pitch, lid = (45, 65), (height, height + shop.between(0.015, 0.05))
    shop.shell((0, width), (0, depth), (0, height), shop.between(0.012, 0.03), "top")
    if shop.chance(0.7):
        shop.box((0, width), (0, depth), lid, shop.hinge((-1, 0, 0), (0, depth, height), (0, 110)))
    else:
        shop.box((0, width / 2), (0, depth), lid, shop.hinge((0, -1, 0), (0, 0, height), (0, 110)))
        shop.box((width / 2, width), (0, depth), lid, shop.hinge((0, 1, 0), (width, 0, height), (0, 110)))


def laptop(shop: Workshop) -> None:
    depth, base = shop.between(0.6, 0.8), shop.between(0.025, 0.06)
    shop.box((0, 1), (0, depth), (0, base))
    shop.box((0.08, 0.92), (0.4 * depth, 0.9 * depth), (base, base + 0.004))
    screen = shop.hinge((-1, 0, 0), (0, depth, base), (15, 135))
    shop.box((0, 1), (0, depth), (base + 0.005, base + shop.between(0.02, 0.035)), screen)


def oven(shop: Workshop) -> None:
    width, depth, height = shop.between(0.55, 0.9), shop.between(0.5, 0.7), shop.between(0.55, 0.95)
    x, controls = (0.02, width - 0.02), height - shop.between(0.08, 0.16)
    shop.shell((0, width), (0, depth), (0, height), 0.03, "front")
    shop.box((0, width), (-PANEL, depth), (controls, height))
    for dial in divide(x, shop.count(2, 5), shop.rng):
        _knob(shop, sum(dial) / 2, (controls + height) / 2, 0)
    sill = shop.between(0.16, 0.24) if height > 0.75 and shop.chance(0.6) else 0.03
    if sill > 0.03:
        _drawers(shop, x, (0.03, sill - 0.02), depth, most=1)
    for level in (sill - 0.01, (sill + controls) / 2):
        shop.box(x, (0.01, depth), about(level, 0.012))
    _door(shop, x, (sill, controls - 0.01), "bottom")


def bucket(shop: Workshop) -> None:
    radius, height = shop.between(0.25, 0.4), shop.between(0.45, 0.8)
    shop.cylinder((-radius, radius), (-radius, radius), (0, height), Z, cup=True)
    handle, reach = shop.hinge((-1, 0, 0), (0, 0, height), (0, 180)), radius + 0.04
    shop.shell((-reach, reach), (-reach, 0), about(height, 0.04), 0.035, "back top bottom", handle)


def eyeglasses(shop: Workshop) -> None:
    lens, length, temple = shop.between(0.25, 0.38), shop.between(0.75, 0.95), about(0.06, shop.between(0.04, 0.07))
    shop.pitch = (60, 80)
    shop.box((-0.5, 0.5), (0, 0.04), temple)
    for side in (-1, 1):
        shop.cylinder(about(side * 0.27, 0.42), (0, 0.04), about(0, lens), Y)
        arm = shop.hinge((0, 0, side), (side * 0.48, 0.04, 0), (0, 80))
        shop.box(about(side * 0.48, 0.04), (0.04, length), temple, arm)


def scissors(shop: Workshop) -> None:
    blade, grip, ring = shop.between(0.45, 0.65), shop.between(0.2, 0.3), shop.between(0.14, 0.2)
    shop.pitch = (60, 80)
    for part, z, y in (
        (0, (0, 0.02), (0, ring)),
        (shop.hinge((0, 0, 1), (0, 0, 0), (0, 60)), (0.02, 0.04), (-ring, 0)),
    ):
        shop.box((-grip, blade), about(0, 0.06), z, part)
        shop.shell((-grip - 1.3 * ring, -grip), y, z, 0.035, "top bottom", part)


def trash_can(shop: Workshop) -> None:
    x, y, height = (0, shop.between(0.35, 0.6)), (0, shop.between(0.35, 0.55)), shop.between(0.6, 1.0)
    lid, top = shop.hinge((-1, 0, 0), (0, y[1], height)), (height, height + shop.between(0.02, 0.06))
    if shop.chance(0.5):
        shop.cylinder(x, y, (0, height), Z, cup=True)
        shop.cylinder(x, y, top, Z, lid)
    else:
        shop.shell(x, y, (0, height), 0.015, "top")
        shop.box(x, y, top, lid)


def trolley(shop: Workshop) -> None:
    width, depth, height = shop.between(0.45, 0.8), shop.between(0.4, 0.6), shop.between(0.6, 0.9)
    wheel = shop.between(0.14, 0.24)
    _legs(shop, width, depth, (wheel / 2, height), 0.03)
    for level in np.linspace(wheel, height, shop.count(2, 3)).tolist():
        shop.box((0, width), (0, depth), about(level, 0.02))
    for x in (-0.025, width + 0.025):
        for y in (0, depth):
            part = shop.hinge((1, 0, 0), (x, y, wheel / 2), (0, 360))
            shop.cylinder(about(x, 0.04), about(y, wheel), (0, wheel), X, part)


def washing_machine(shop: Workshop) -> None:
    width, depth, height = shop.between(0.55, 0.7), shop.between(0.5, 0.7), shop.between(0.8, 1.0)
    size = width * shop.between(0.55, 0.75)
    x, z, side = about(width / 2, size), about(0.45 * height, size), shop.count(0, 1)
    shop.shell((0, width), (0, depth), (0, height), (width - size) / 2, "front")
    shop.box((0, width), (0, depth), (0, z[0]))
    shop.box((0, width), (0, depth), (z[1], height))
    shop.cylinder(x, (-0.04, 0), z, Y, shop.hinge((0, 0, 2 * side - 1), (x[side], -0.04, 0)))


_CABINETS = (hinged_cabinet, drawer_cabinet, combo_cabinet, triple_cabinet, stacked_cabinet)
_OTHERS = (door, table, box, laptop, oven, bucket, eyeglasses, scissors, trash_can, trolley, washing_machine)
FAMILIES = {family.__name__: family for family in (*_CABINETS, *_OTHERS)}


def make(family: str, rng: np.random.Generator) -> Articulated:
    shop = Workshop(rng)
    FAMILIES[family](shop)
    return shop.finish()
