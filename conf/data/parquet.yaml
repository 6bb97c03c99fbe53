# data.root is a Parquet file with embedded images, or the folder that holds a set's files.
defaults: [_photos, _self_]
_target_: runner.components.parquet
label_column: null  # null finds it by its usual names
labels: null        # single or multi: whether an image has one label or any number; null tells from the data
