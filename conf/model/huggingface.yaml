# A Hugging Face image classifier, or a bare backbone with a new head.
defaults: [_hub, _self_]
_target_: runner.components.huggingface_classifier
name: microsoft/resnet-50  # a repository's id, or a folder
pooling: null              # of CLIP and its like: published (their image embedding) or patches (the mean); null is published, or as init_from's run did
