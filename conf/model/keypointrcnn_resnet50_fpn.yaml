defaults: [torchvision_detector, _self_]
name: keypointrcnn_resnet50_fpn
