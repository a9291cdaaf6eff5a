"""torchvision's operators, against loops that take one pixel at a time."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import opscript

vision = opscript.ops.torchvision
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(2, 12, 9, 11)).astype(np.float32)
REGIONS = np.array(
    [[0, 1, 1, 15, 13], [1, 3.3, 2.6, 8.2, 17.1], [1, -7, -5, 5, 4], [0, 14, 10, 30.7, 25.3], [1, 5, 5, 5.5, 5.25]],
    np.float32,
)


@pytest.fixture(params=["eager", "native"])
def call(request):
    def scripted(name, *arguments):
        tensors = {f"x{index}": each for index, each in enumerate(arguments) if isinstance(each, np.ndarray)}
        spelled = ", ".join(f"x{i}" if f"x{i}" in tensors else repr(each) for i, each in enumerate(arguments))
        source = f"def f({', '.join(tensors)}): return torch.ops.torchvision.{name}({spelled})"
        return opscript.CompilationUnit(source).f(*tensors.values())

    return scripted if request.param == "native" else lambda name, *arguments: getattr(vision, name)(*arguments)


def bilinear(plane, y, x):
    """With zeros all around."""
    taps = itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1))
    inside = ((row, column) for row, column in taps if 0 <= row < plane.shape[0] and 0 <= column < plane.shape[1])
    return sum(plane[row, column] * (1 - abs(y - row)) * (1 - abs(x - column)) for row, column in inside)


def aligned_bin(plane, region, row, column, ratio, aligned):
    left, top, right, bottom = region * 0.5 - 0.5 * aligned
    samples = []
    for start, end, bins, index in ((top, bottom, 2, row), (left, right, 3, column)):
        step = (end - start if aligned else max(end - start, 1)) / bins
        count = ratio if ratio > 0 else math.ceil(step)
        samples.append([start + step * (index + (each + 0.5) / count) for each in range(count)])
    height, width = plane.shape
    points = list(itertools.product(*samples))
    near = (point for point in points if -1 <= point[0] <= height and -1 <= point[1] <= width)
    return sum(bilinear(plane, np.clip(y, 0, height - 1), np.clip(x, 0, width - 1)) for y, x in near) / len(points)


def for_each_bin(pool, by_position):
    pooled = np.zeros((len(REGIONS), 2 if by_position else 12, 2, 3), np.float32)
    for region, channel, row, column in np.ndindex(pooled.shape):
        plane = IMAGES[int(REGIONS[region, 0]), channel * 6 + row * 3 + column if by_position else channel]
        pooled[region, channel, row, column] = pool(plane, REGIONS[region, 1:], row, column)
    return pooled


@pytest.mark.parametrize("ratio", [2, -1])
def test_aligning(call, ratio):
    for aligned in (False, True):
        want = for_each_bin(lambda *place, aligned=aligned: aligned_bin(*place, ratio, aligned), False)
        got = call("roi_align", IMAGES, REGIONS, 0.5, 2, 3, ratio, aligned)
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    got, channels = call("ps_roi_align", IMAGES, REGIONS, 0.5, 2, 3, ratio)
    want = for_each_bin(lambda *place: aligned_bin(*place, ratio, True), True)
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    assert channels.dtype == np.int32 and channels[-1].ravel().tolist() == list(range(12))
    assert call("roi_align", IMAGES, REGIONS[:0], 0.5, 2, 3, ratio, True).shape == (0, 12, 2, 3)


def window(plane, region, row, column, extra):
    left, top, right, bottom = (int(math.copysign(abs(each) * 0.5 + 0.5, each)) for each in region)
    for axis, (start, end, bins, index) in enumerate(((top, bottom, 2, row), (left, right, 3, column))):
        length = max(end - start + extra, 1)
        pixels = range(start + index * length // bins, start + math.ceil((index + 1) * length / bins))
        plane = plane.take(np.array([i for i in pixels if 0 <= i < plane.shape[axis] - 1 + extra], int), axis)
    return plane if plane.size else np.zeros(1)


def test_pooling(call):
    got, places = call("roi_pool", IMAGES, REGIONS, 0.5, 2, 3)
    np.testing.assert_array_equal(got, for_each_bin(lambda *place: window(*place, 1).max(), False), strict=True)
    assert IMAGES[1, 4].flat[places[1, 4, 1, 2]] == got[1, 4, 1, 2] and places[2, 0, 0, 0] == -1
    got, _ = call("ps_roi_pool", IMAGES, REGIONS, 0.5, 2, 3)
    np.testing.assert_allclose(got, for_each_bin(lambda *place: window(*place, 0).mean(), True), atol=1e-6)


@pytest.mark.parametrize("use_mask", [False, True])
def test_deformable_convolution(call, use_mask):
    shapes = (1, 4, 5, 6), (2, 2, 2, 3), (1, 24, 3, 2), (1, 12, 3, 2), (2,)
    x, weight, offset, mask, bias = (RANDOM.normal(size=shape).astype(np.float32) for shape in shapes)
    want = np.zeros((1, 2, 3, 2), np.float32) + bias[:, None, None]
    for out, row, column, inner, i, j in np.ndindex(2, 3, 2, 2, 2, 3):
        tap = out * 6 + i * 3 + j
        down, across = offset[0, 2 * tap : 2 * tap + 2, row, column]
        sample = bilinear(x[0, out * 2 + inner], row * 2 - 1 + i + down, column + j * 2 + across)
        want[0, out, row, column] += weight[out, inner, i, j] * sample * (mask[0, tap, row, column] if use_mask else 1)
    got = call("deform_conv2d", x, weight, offset, mask, bias, 2, 1, 1, 0, 1, 2, 2, 2, use_mask)
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_suppression_keeps_the_first_of_equals(call):
    corners = RANDOM.integers(0, 20, (80, 2))
    boxes = np.hstack([corners, corners + RANDOM.integers(1, 12, (80, 2))]).astype(np.float32)
    scores, kept = RANDOM.integers(0, 9, 80).astype(np.float32), []

    def overlap(one, other):
        shared = np.prod((np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0))
        return shared / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - shared)

    for index in sorted(range(80), key=lambda index: -scores[index]):
        if all(overlap(boxes[index], boxes[other]) <= 0.25 for other in kept):
            kept.append(index)
    assert call("nms", boxes, scores, 0.25).tolist() == kept
    assert call("nms", boxes[:0], scores[:0], 0.25).shape == (0,)


def test_rotated_boxes_overlap_as_their_pixels_do(call):
    boxes = np.hstack([RANDOM.uniform(-2, 2, (6, 2)), RANDOM.uniform(2, 7, (6, 2)), RANDOM.uniform(-180, 180, (6, 1))])
    boxes = np.vstack([boxes, [[0, 0, 4, 2, 0], [0, 0, 2, 4, 90], [4, 0, 4, 2, 0]]]).astype(np.float32)
    y, x = np.mgrid[-8:8:0.02, -8:8:0.02] + 0.01
    covered = []
    for centre_x, centre_y, width, height, degrees in boxes:
        turned = ((x - centre_x) + 1j * (y - centre_y)) * np.exp(1j * np.radians(degrees))
        covered.append((abs(turned.real) < width / 2) & (abs(turned.imag) < height / 2))
    want = [[(one & other).sum() / (one | other).sum() for other in covered] for one in covered]
    np.testing.assert_allclose(call("box_iou_rotated", boxes, boxes), want, atol=2e-3)


@pytest.mark.parametrize(
    "name, arguments, words",
    [
        ("nms", (REGIONS, REGIONS[:, 0], 0.5), r"shape \[n, 4\]"),
        ("roi_align", (IMAGES, REGIONS[:, 1:], 1.0, 2, 2, 2, True), r"shape \[n, 5\]"),
        ("roi_align", (IMAGES[:1], REGIONS, 1.0, 2, 2, 2, True), "(?i)index|range"),
        ("roi_pool", (IMAGES[:1], REGIONS, 1.0, 2, 2), "is in image 1"),
        ("ps_roi_pool", (IMAGES, REGIONS, 1.0, 5, 1), "do not divide"),
    ],
)
def test_bad_arguments_are_named(call, name, arguments, words):
    with pytest.raises((RuntimeError, IndexError), match=words):
        call(name, *arguments)


def test_a_user_may_define_one_of_them():
    program = """
import opscript

@opscript.op("torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
def nms(dets, scores, iou_threshold):
    return scores + iou_threshold

f = opscript.CompilationUnit("def f(x): return torch.ops.torchvision.nms(x, x, 2.0) * 2").f
assert f(opscript.ones(1)).tolist() == [6] and opscript.ops.torchvision.roi_align
"""
    subprocess.run([sys.executable, "-c", program], check=True)
