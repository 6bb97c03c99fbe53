defaults: [huggingface_detector, _self_]
name: Roboflow/rf-detr-small
options: {dropout: 0.0}  # as its authors train it; transformers' default is 0.1
