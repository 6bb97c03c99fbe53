# A Hugging Face detector of the DETR family, such as DETR, RT-DETR, D-FINE or RF-DETR.
defaults: [_hub, _self_]
_target_: runner.components.huggingface_detector
name: facebook/detr-resnet-50
loss: authors    # for RF-DETR and D-FINE: the loss as their authors define it, or as transformers computes it
multiscale: 0.0  # for models that make images square: each training batch's side varies by up to this fraction
