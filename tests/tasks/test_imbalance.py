from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import runner
from runner import components
from support import TINY, assert_resumes_and_scores_again, assert_same_weights, cli, refused, train
from support.data import COLOURS, PHOTOS, photo_folder, picture


def unequal():
    photo_folder("set", [("train", 1), ("val", 2)])
    for index in range(1, 10):
        picture(f"set/train/red/{index}.jpg", COLOURS["red"], seed=100 + index)
    return (*PHOTOS, "data.root=set")


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:y_pred contains", "ignore:A single label")
@pytest.mark.parametrize("seed", range(20))
def test_the_metrics_are_scikit_learns(seed):
    random = np.random.RandomState(seed)
    logits, labels = torch.tensor(random.randn(30, 7)), torch.tensor(random.geometric(0.4, 30).clip(0, 6))
    task = components.Classification(7, 0, 0, 0, None)
    predictions = [task.predict(lambda x: x, batch) for batch in zip(logits.split(8), labels.split(8), strict=True)]
    subsets = np.vstack([np.ones(30, dtype=bool), random.rand(2, 30) < 0.5])
    scores, parts = task.score(predictions, None), task.subset_scores(predictions, None, subsets)
    for row, kept in enumerate(subsets):
        true, said = labels[kept], logits.argmax(1)[kept]
        assert parts["macro_f1"][row] == pytest.approx(metrics.f1_score(true, said, average="macro"))
        assert parts["balanced_accuracy"][row] == pytest.approx(metrics.balanced_accuracy_score(true, said))
    assert (scores["macro_f1"], scores["balanced_accuracy"]) == (parts["macro_f1"][0], parts["balanced_accuracy"][0])


def test_balanced_weights_are_scikit_learns_and_do_not_depend_on_accumulation():
    base = (*unequal(), "model=mlp", "model.widths=[4]")
    balanced = assert_resumes_and_scores_again((*base, "task.class_weights=balanced"))
    blue, green, red = compute_class_weight("balanced", classes=np.arange(3), y=[0, 1, *[2] * 10])
    named = train(
        f"task.class_weights={{blue:{blue},red:{red}}}",
        f"task.class_weights.green={green}",
        "trainer.accumulate=4",
        base=base,
        name="named",
    )
    assert_same_weights(named.weights, balanced.weights, atol=1e-5)
    assert balanced.column("train/loss") != train(base=base, name="plain").column("train/loss")
    assert "green?" in refused(*base, "task.class_weights={gren:2}")
    assert "allow_doubts=true" in refused(*base, "task.class_weights=balanced", "sampler=balanced")


def test_the_weighted_loss_by_hand():
    task = components.Classification(2, 0, 0, 0, None, {"b": 3}, ["a", "b"])
    loss = task.losses(lambda x: x, (torch.tensor([[0.25, 0.75], [0.5, 0.5]]).log(), torch.tensor([0, 1])))
    assert loss["cross_entropy"].item() == pytest.approx((np.log(4) + 3 * np.log(2)) / 2)


def test_check_hints_at_very_unequal_classes():
    text = cli("check", *unequal()).text
    assert "red has 10 training images" in text and "class_weights=balanced" in text and "val/macro_f1" in text
    assert (
        "unequal"
        not in cli("check", *TINY).text + cli("check", *unequal(), "sampler=balanced", "monitor.metric=macro_f1").text
    )


@pytest.mark.charts
def test_a_verdict_on_macro_f1_counts_the_images():
    verdict = runner.sweep(
        *TINY, "trainer.max_steps=1", "monitor.metric=val/macro_f1", "task.class_weights=null,balanced"
    ).document
    assert verdict["metric"] == "val/macro_f1" and verdict["counts_images"] and len(verdict["arms"]) == 2


def test_a_model_may_return_its_scores_as_an_attribute_or_in_a_dict():
    task, batch = components.Classification(2, 0, 0, 0, None), (torch.tensor([[0.25, 0.75]]).log(), torch.tensor([0]))
    for model in (lambda x: SimpleNamespace(logits=x), lambda x: {"logits": x}):
        assert task.losses(model, batch)["cross_entropy"].item() == pytest.approx(np.log(4))
    with pytest.raises(runner.UserError, match="num_classes"):
        task.losses(lambda x: x[:, :1], batch)
