"""Holds the losses against transformers' own, or where those differ from the authors', against their parts."""

from collections import Counter

import pytest
import torch
import transformers
from transformers.loss.loss_d_fine import DFineLoss

from runner import components
from support.repositories import repository

SIDE = 64
CLASSES = ["triangle", "unused", "circle"]


def batch(counts):
    """Returns images with that many objects each, our targets for them, and transformers' labels."""
    generator = torch.Generator().manual_seed(1)
    images = list(torch.rand(len(counts), 3, SIDE, SIDE, generator=generator))
    targets, labels = [], []
    for count in counts:
        corners, sizes = (0.05 + 0.4 * torch.rand(count, 2, generator=generator) for _ in range(2))
        classes = torch.randint(3, (count,), generator=generator)
        targets.append({"boxes": SIDE * torch.cat([corners, corners + sizes], 1), "labels": classes + 1})
        labels.append({"boxes": torch.cat([corners + sizes / 2, sizes], 1), "class_labels": classes})
    return images, targets, labels


def both(kind, options, **more):
    ours = components.huggingface_detector(str(repository(kind)), None, False, options, CLASSES, SIDE, **more)
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(kind, **options)
    ours.net.load_state_dict(theirs.state_dict())
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.requires_grad_(own.requires_grad)  # from_pretrained thaws the constants that define D-FINE's bins.
    return ours.train(), theirs.train()


def our_loss(model, images, targets):
    torch.manual_seed(0)
    return model(images, targets)["total"]


def their_output(kind, model, images, labels):
    inputs = transformers.AutoImageProcessor.from_pretrained(kind)(images, do_rescale=False, return_tensors="pt")
    torch.manual_seed(0)
    return model(**inputs, labels=labels)


def assert_same(ours, our_loss, theirs, their_loss):
    assert our_loss.item() == pytest.approx(their_loss.item(), rel=1e-4)
    gradients = []
    for model, loss in [(ours, our_loss), (theirs, their_loss)]:
        trained = [one for one in model.parameters() if one.requires_grad]
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.parametrize(("kind", "loss"), [("rf_detr", "authors"), ("d_fine", "transformers")])
def test_the_loss_and_its_gradient_are_transformers(kind, loss):
    ours, theirs = both(kind, {}, loss=loss)
    for counts in [(3, 0, 8), (0,)]:  # 8 objects are more than there are queries.
        images, targets, labels = batch(counts)
        assert_same(ours, our_loss(ours, images, targets), theirs, their_output(kind, theirs, images, labels).loss)


def test_a_confident_rf_detr_keeps_a_finite_loss():
    (ours, theirs), (images, targets, labels) = both("rf_detr", {}), batch([2])
    for net in (ours.net, theirs):
        torch.nn.init.constant_(net.class_embed.bias, 25)
    assert not their_output("rf_detr", theirs, images, labels).loss.isfinite()
    assert our_loss(ours, images, targets).isfinite()


def d_fine_by_parts(config, output, labels):
    """Each layer's distributions go with its own boxes, and boxes are scored on the union of all layers' matches."""
    criterion, noise = DFineLoss(config), output.denoising_meta_values
    logits, boxes = output.intermediate_logits, output.intermediate_reference_points
    corners, starts = output.intermediate_predicted_corners, output.initial_reference_points

    def layers(queries):
        found = [{"logits": logits[:, n, queries], "pred_boxes": boxes[:, n, queries]} for n in range(logits.shape[1])]
        teacher = {"teacher_corners": corners[:, -1, queries], "teacher_logits": logits[:, -1, queries].detach()}
        for n, layer in enumerate(found[1:]):
            layer |= teacher | {"pred_corners": corners[:, n, queries], "ref_points": starts[:, n, queries]}
        return found

    def weighted(names, layer, matches):
        count = max(1, sum(len(queries) for queries, _ in matches))
        terms = (criterion.get_loss(name, layer, labels, matches, count) for name in names)
        return sum(criterion.weight_dict[name] * value for term in terms for name, value in term.items())

    real = [{"logits": output.enc_topk_logits, "pred_boxes": output.enc_topk_bboxes}, *layers(slice(-6, None))]
    matches, union = [criterion.matcher(layer, labels) for layer in real], []
    for image in zip(*matches, strict=True):
        votes = Counter(pair for own in image for pair in zip(*(side.tolist() for side in own), strict=True))
        best = dict(sorted(votes, key=lambda pair: (votes[pair], -pair[1])))  # The last for a query wins.
        union.append(tuple(torch.tensor(list(side), dtype=torch.long) for side in (best, best.values())))
    total = sum(
        weighted(["vfl"], layer, own) + weighted(["boxes", "local"], layer, union)
        for layer, own in zip(real, matches, strict=True)
    )
    if noise:
        known = criterion.get_cdn_matched_indices(noise, labels)
        total += sum(weighted(criterion.losses, layer, known) for layer in layers(slice(-6)))
    return total


# transformers' parts weigh the denoising queries' distillation otherwise, so it and they are checked in turn.
@pytest.mark.parametrize("options", [{"num_denoising": 0, "weight_loss_ddf": 500.0}, {"weight_loss_ddf": 0.0}])
def test_d_fine_has_its_authors_loss(options):
    ours, theirs = both("d_fine", options)
    for counts in [(3, 0, 1), (0, 0)]:
        images, targets, labels = batch(counts)
        expected = d_fine_by_parts(theirs.config, their_output("d_fine", theirs, images, labels), labels)
        assert_same(ours, our_loss(ours, images, targets), theirs, expected)
