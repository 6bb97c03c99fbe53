defaults:
- _hub
- _self_
_target_: runner.components.huggingface_detector
name: facebook/detr-resnet-50
