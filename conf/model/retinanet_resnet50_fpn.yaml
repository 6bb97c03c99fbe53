defaults: [torchvision_detector, _self_]
name: retinanet_resnet50_fpn
