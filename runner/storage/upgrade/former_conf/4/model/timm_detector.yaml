_target_: runner.components.backbone_detector
detector: fasterrcnn
backbone: resnet50
pretrained: false
fpn_channels: 256
head_width: 1024
min_stride: 4
options: {}
