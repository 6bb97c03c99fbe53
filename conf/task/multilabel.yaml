# Any number of labels for an image. A table that has such labels chooses this task by itself.
defaults: [classification, _self_]
_target_: runner.components.Multilabel
