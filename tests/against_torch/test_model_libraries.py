"""Models of torchvision, timm and transformers, where those are installed."""

import importlib
import io
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opscript


def reloaded(model):
    opscript.save(model, file := io.BytesIO())
    return opscript.load(io.BytesIO(file.getvalue()), backend="python")


@pytest.fixture(scope="module", autouse=True)
def vision():
    """Where its C++ does not suit this build of torch, it imports only once two of its operators have names."""
    try:
        return pytest.importorskip("torchvision")
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        return importlib.import_module("torchvision")


@pytest.mark.parametrize("ratio, aligned", [(2, False), (-1, True)])
def test_roi_align_is_that_of_torchvision(vision, ratio, aligned):
    torch.manual_seed(0)
    x, corners = torch.randn(2, 3, 9, 8), torch.rand(5, 2) * 7 + 1
    rois = torch.cat([torch.randint(2, (5, 1)), corners, corners + torch.rand(5, 2) * 7], 1)
    with torch.compiler.set_stance("force_eager"):
        want = importlib.import_module("torchvision.ops.roi_align")._roi_align(x, rois, 0.5, 3, 2, ratio, aligned)
    assert_close(opscript.script(vision.ops.RoIAlign((3, 2), 0.5, ratio, aligned))(x, rois), want)


def test_rotated_boxes_turn_as_in_torchvision(vision):
    """The first box's corner lies within a speck that is centred on it."""
    box = torch.tensor([[3.0, 4.0, 6.0, 2.0, 25.0]])
    corner = vision.ops.box_convert(box, "cxcywhr", "xyxyxyxy")[:, :2]
    speck = torch.cat([corner, torch.tensor([[0.5, 0.5, 25.0]])], 1)
    assert_close(opscript.ops.torchvision.box_iou_rotated(box, speck), torch.tensor([[0.0625 / 12.1875]]))


@pytest.mark.filterwarnings("ignore:RCNN always returns")
def test_a_detector_scripts_and_loads(vision, monkeypatch):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8))
    backbone.out_channels = 8
    pools = {f"{part}_roi_pool": vision.ops.MultiScaleRoIAlign(["0"], 3, 2) for part in ("box", "mask")}
    anchors = vision.models.detection.rpn.AnchorGenerator(((16, 32),), ((1.0, 2.0),))
    sizes = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 9, "box_detections_per_img": 3}
    model = vision.models.detection.MaskRCNN(backbone, 3, rpn_anchor_generator=anchors, **pools, **sizes).eval()
    images = [torch.rand(3, 60, 80)]
    with torch.no_grad():
        _, got = reloaded(opscript.script(model, backend="python"))(images)
        monkeypatch.setattr(vision.ops.boxes, "nms", opscript.ops.torchvision.nms)
        with torch.compiler.set_stance("force_eager"):
            want = model(images)
    assert len(want[0]["boxes"]) == 3
    assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_the_example_is_the_resnet_of_timm():
    theirs, x = (
        pytest.importorskip("timm").create_model("resnet18", zero_init_last=False).eval(),
        torch.randn(1, 3, 32, 32),
    )
    ours = runpy.run_path(Path(__file__).parents[2] / "examples/resnet18.py")["ResNet18"]().eval()
    ours.load_state_dict(theirs.state_dict())
    assert_close(torch.from_numpy(ours(x.numpy())), theirs(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_transformers_take_other_lengths_and_masks(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    example = {"attention_mask": torch.ones(1, 4, dtype=torch.long)}
    traced = opscript.jit.trace(model, torch.randint(50, (1, 4)), example_kwarg_inputs=example)
    tokens, mask = torch.randint(50, (2, 7)), (torch.arange(7) < torch.tensor([[7], [3]])).long()
    with torch.no_grad():
        assert_close(reloaded(traced)(tokens, mask), dict(model(tokens, attention_mask=mask)))
