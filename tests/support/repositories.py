"""Small Hugging Face models with random weights, saved as their publishers save them."""

import os
import shutil
from pathlib import Path

import torch
import transformers as hf

_SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
_VIT = _SMALL | {"image_size": 16, "patch_size": 8}
_CROPPED = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
_STAGES = {"embedding_size": 8, "hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
_DECODER = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 2}
_REAL_TIME = _DECODER | {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
_REAL_TIME |= {"num_queries": 6, "num_denoising": 6}
_WINDOWED = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [1, 2]}
_WINDOWED |= {"image_size": 48, "patch_size": 8, "num_windows": 2}
_GROUPED = {"d_model": 32, "decoder_ffn_dim": 16, "decoder_layers": 2, "c2f_num_blocks": 1, "num_queries": 6}
_GROUPED |= {"group_detr": 2, "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
_LABELS = {"id2label": dict(enumerate(["triangle", "unused", "Circle"]))}


def _model_and_processor(kind):
    square = {"size": {"height": 64, "width": 64}}
    late = {"out_indices": [2, 3, 4]}
    return {
        "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**_VIT)), hf.BitImageProcessor(**_CROPPED)),
        "vit": lambda: (
            hf.ViTForImageClassification(hf.ViTConfig(**_VIT, num_labels=3)),
            hf.ViTImageProcessor(size={"height": 16, "width": 16}),
        ),
        "mae": lambda: (hf.ViTMAEModel(hf.ViTMAEConfig(**_VIT)), hf.BitImageProcessor(**_CROPPED)),
        "dinov3": lambda: (hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**_VIT)), hf.BitImageProcessor(**_CROPPED)),
        "clip": lambda: (
            hf.CLIPModel(hf.CLIPConfig(vision_config=_VIT, text_config=_SMALL | {"vocab_size": 8})),
            hf.CLIPImageProcessor(**_CROPPED),
        ),
        "resnet": lambda: (
            hf.ResNetForImageClassification(hf.ResNetConfig(**_STAGES, num_labels=3)),
            hf.MobileViTImageProcessor(**_CROPPED),  # blue first, and not normalised
        ),
        "detr": lambda: (
            hf.DetrForObjectDetection(
                hf.DetrConfig(backbone_config=hf.ResNetConfig(**_STAGES), num_queries=6, **_DECODER, **_LABELS)
            ),
            hf.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 106}),
        ),
        "rt_detr": lambda: (
            hf.RTDetrForObjectDetection(
                hf.RTDetrConfig(backbone_config=hf.RTDetrResNetConfig(**_STAGES, **late), **_REAL_TIME, **_LABELS)
            ),
            hf.RTDetrImageProcessor(**square),
        ),
        "rt_detr_v2": lambda: (
            hf.RTDetrV2ForObjectDetection(
                hf.RTDetrV2Config(backbone_config=hf.RTDetrResNetConfig(**_STAGES, **late), **_REAL_TIME, **_LABELS)
            ),
            hf.RTDetrImageProcessor(**square),
        ),
        "rf_detr": lambda: (
            hf.RfDetrForObjectDetection(
                hf.RfDetrConfig(backbone_config=hf.RfDetrDinov2Config(**_WINDOWED), **_GROUPED, **_LABELS)
            ),
            hf.RfDetrImageProcessor(**square),
        ),
        "d_fine": lambda: (
            hf.DFineForObjectDetection(
                hf.DFineConfig(
                    backbone_config=hf.RTDetrResNetConfig(**_STAGES, **late), depth_mult=0.34, **_REAL_TIME, **_LABELS
                )
            ),
            hf.RTDetrImageProcessor(**square),
        ),
    }[kind]()


def repository(kind):
    torch.manual_seed(0)
    model, processor = _model_and_processor(kind)
    with torch.no_grad():  # or every image would get nearly the same answer
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(kind)
    processor.save_pretrained(kind)
    return Path(kind).absolute()


def stand_in_for(name):
    """Returns a small repository of the family that the published model of this name is of."""
    kinds = {"dinov2": "dinov2", "rf-detr": "rf_detr", "dfine": "d_fine", "detr": "detr"}
    return repository(next(kinds[word] for word in kinds if word in name))


def publish(folder, name, commit):
    """Lays out the Hugging Face cache as a download would."""
    root = Path(os.environ["HF_HOME"], "hub", f"models--{name.replace('/', '--')}")
    shutil.copytree(folder, root / "snapshots" / commit, dirs_exist_ok=True)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs/main").write_text(commit)
    return root
