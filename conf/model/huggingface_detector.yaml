# A Hugging Face detector of the DETR family, such as DETR, RT-DETR or D-FINE.
defaults: [_hub, _self_]
_target_: runner.components.huggingface_detector
name: facebook/detr-resnet-50
