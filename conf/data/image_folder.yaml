# data.root holds class folders, directly or inside train/, val/ and test/. Tables, shards and zips are recognised.
defaults: [_photos, _self_]
_target_: runner.components.image_folder
labels: null        # single or multi: whether an image has one label or any number; null tells from the data
