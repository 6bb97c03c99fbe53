import pytest
import torch
from torchvision.models.detection.roi_heads import RoIHeads

from runner.models.box_voting import vote_on_boxes
from support import TINY_DETECTOR, train, trained


@pytest.mark.quick
def test_a_box_moves_to_the_weighted_mean_of_its_own_class():
    heads = RoIHeads(None, None, None, 0.5, 0.5, 8, 0.25, None, 0.05, 0.5, 10)
    # With the first box, the second has an IoU of 0.8 and the third of 0.55. The fourth is of another class.
    proposals = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 5.5], [0, 0, 10, 9]])
    probabilities = torch.tensor([[0.09, 0.9, 0.01], [0.39, 0.6, 0.01], [0.49, 0.5, 0.01], [0.19, 0.01, 0.8]])
    vote_on_boxes(heads, 0.6)
    (boxes,), (scores,), (labels,) = heads.postprocess_detections(
        probabilities.log(), torch.zeros(4, 12), [proposals], [(20, 20)]
    )
    bottom = (0.9 * 0.4 * 10 + 0.6 * 0.2 * 8) / (0.9 * 0.4 + 0.6 * 0.2)
    assert boxes.flatten().tolist() == pytest.approx([0, 0, 10, bottom, 0, 0, 10, 9], abs=1e-5)
    assert scores.tolist() == pytest.approx([0.9, 0.8]) and labels.tolist() == [1, 2]


def test_a_second_round_may_do_without_voting():
    first = trained(base=TINY_DETECTOR, name="first")
    second = train(f"init_from={first.path}", "model.box_voting=null", "trainer.max_steps=1", base=TINY_DETECTOR)
    assert first.checkpoint()["config"]["model"]["box_voting"] and second.summary["step"] == 1
