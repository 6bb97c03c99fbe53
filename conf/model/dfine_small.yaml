defaults: [huggingface_detector, _self_]
name: ustc-community/dfine-small-coco
options: {freeze_backbone_batch_norms: false}  # as its authors train it; they freeze those of Large and XLarge
