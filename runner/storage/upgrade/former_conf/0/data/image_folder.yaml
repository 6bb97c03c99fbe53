defaults:
- _photos
- _self_
_target_: runner.components.image_folder
