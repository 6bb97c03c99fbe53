defaults: [torchvision_detector, _self_]
name: maskrcnn_resnet50_fpn
