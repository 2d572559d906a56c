"""torchvision's architectures, with random weights, in float32 (float64 on CUDA)."""

import pytest
import torch
from reference import both_routes, same, train, twins
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from .available import library
from .compare import (
    LIMIT,
    check_gradients,
    check_step,
    freeze_batchnorm,
    relative_error,
    without_dropout,
)

models = library("torchvision.models")
pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),  # such as a fallback
    pytest.mark.usefixtures("float64_on_cuda"),
]


def test_resnet_with_the_one_line_swap(rig):
    net, twin = twins(freeze_batchnorm(models.resnet18(num_classes=10)))
    model = rig.wrap(net, device_ids=(0, 1, 2), shares=(5, 2, 1))
    images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    output, expected = model(images), twin(images)
    F.cross_entropy(output, labels.to(output.device)).backward()
    F.cross_entropy(expected, labels).backward()
    assert model.plan.sizes == (5, 2, 1)
    assert relative_error([output], [expected]) < LIMIT
    check_gradients(net, twin)


@both_routes
def test_resnet_with_synchronised_batchnorm(rig, route):
    net, twin = twins(models.resnet18(num_classes=10))
    model = rig.wrap(net, loss_fn=nn.CrossEntropyLoss(), sync_batchnorm=True)
    images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    loss = train(model, route, images, target=labels)
    assert model.plan.sizes == (6, 2)
    check_step(net, twin, loss, F.cross_entropy(twin(images), labels))
    for buffer, reference in zip(net.buffers(), twin.buffers(), strict=True):
        same(buffer, reference, LIMIT)


def segmentation_loss(output, target):
    main, aux = (F.cross_entropy(output[key], target, ignore_index=255) for key in ("out", "aux"))
    return main + 0.5 * aux


@both_routes
def test_deeplab_with_void_pixels(rig, route):
    net = models.segmentation.deeplabv3_mobilenet_v3_large(
        weights_backbone=None, num_classes=5, aux_loss=True
    )
    images, masks = torch.randn(4, 3, 32, 32), torch.randint(5, (4, 32, 32))
    masks[3, 4:] = masks[0, :2] = 255  # so pixels are not in proportion to samples
    calibrate(net, torch.randn(16, 3, 32, 32))
    net, twin = twins(freeze_batchnorm(without_dropout(net)))
    model = rig.wrap(net, loss_fn=segmentation_loss)
    loss = train(model, route, images, target=masks)
    assert model.plan.sizes == (3, 1)
    check_step(net, twin, loss, segmentation_loss(twin(images), masks))


@torch.no_grad()
def calibrate(net, *batch):
    """With BatchNorm's initial statistics, a MobileNet's activations fade to nothing."""
    for each in net.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.momentum = 1.0
    net(*batch)


def detector(**options):
    return models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_post_nms_top_n_train=8,
        rpn_post_nms_top_n_test=8,
        **options,
    )


def scenes(count):
    """Square images of different sizes, each with one or two bright boxes."""
    images, targets = [], []
    for k in range(count):
        image = torch.rand(3, 48 + 4 * k, 48 + 4 * k) / 4
        boxes = torch.tensor([[2 + k, 4, 24 + k, 30], [20, 22 - k, 46, 44]])[: 1 + k % 2]
        for channel, (left, top, right, bottom) in enumerate(boxes.tolist()):
            image[channel, top:bottom, left:right] = 1
        images.append(image)
        targets.append({"boxes": boxes.to(image.dtype), "labels": torch.arange(len(boxes)) + 1})
    return images, targets


PER_IMAGE = {"images": "items", "targets": "items"}


def test_faster_rcnn_predicts(rig):
    net = detector()
    images, targets = scenes(4)
    calibrate(net, images, targets)
    net, twin = twins(net.eval())
    model = rig.wrap(net, batch_dims=PER_IMAGE)
    with torch.no_grad():
        found, expected = model(images), twin(images)
    assert model.plan.sizes == (3, 1)
    for detections, reference in zip(found, expected, strict=True):
        assert len(reference["boxes"])
        assert detections["boxes"].device == rig.device(0)
        for key in ("boxes", "labels", "scores"):
            same(detections[key], reference[key], 1e-3)


@pytest.mark.parametrize("reduction", ["auto", "mean"])
def test_faster_rcnn_trains(rig, reduction):
    """Its losses are means over boxes that it draws at random, so here it draws every box."""
    net = detector(box_batch_size_per_image=10**4, rpn_batch_size_per_image=10**4)
    images, targets = scenes(4)
    calibrate(net, images, targets)
    net, twin = twins(freeze_batchnorm(net))
    model = rig.wrap(net, batch_dims=PER_IMAGE, reduction=reduction)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def total():
        return sum(loss.mean() for loss in model(images, targets).values())

    before = total()
    before.backward()
    assert model.plan.sizes == (3, 1)
    home = rig.device(0)  # the bare module's gradient on CUDA is 7e-4 from its own on the CPU
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(home), (images, targets))
    sum(twin.to(home)(*moved).values()).backward()
    check_gradients(net, twin)
    optimizer.step()
    assert total() < before
