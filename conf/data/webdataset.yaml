# data.root is a WebDataset tar, or the folder that holds a set's tars.
defaults: [_photos, _self_]
_target_: runner.components.webdataset
label_column: null  # the extension of the label's member, or its key in the JSON; null finds cls or label
labels: null        # single or multi: whether an image has one label or any number; null tells from the data
