# data.root holds class folders, directly or inside train/, val/ and test/.
defaults: [_photos, _self_]
_target_: runner.components.image_folder
