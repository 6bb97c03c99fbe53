# A torchvision detector with a feature pyramid on any timm backbone.
_target_: runner.components.backbone_detector
detector: fasterrcnn  # fasterrcnn, retinanet, fcos, maskrcnn or keypointrcnn
backbone: resnet50    # any timm model, with or without a tag
pretrained: false     # of the backbone: true, a weights id or a file
fpn_channels: 256     # also the width of the mask and keypoint heads
head_width: 1024      # of the R-CNN box head
min_stride: 4         # of the finest pyramid level, 4 or 8; 8 is faster and 4 finds smaller objects
box_voting: 0.6       # an R-CNN's box becomes the mean of the candidates that overlap it by more than this IoU; or null
options: {}           # further arguments of torchvision's detector class
