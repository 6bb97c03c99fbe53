defaults: [huggingface_detector, _self_]
name: facebook/detr-resnet-50
