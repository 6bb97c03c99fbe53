defaults: [torchvision_detector, _self_]
name: fcos_resnet50_fpn
