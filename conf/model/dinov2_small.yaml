defaults: [huggingface, _self_]
name: facebook/dinov2-small
