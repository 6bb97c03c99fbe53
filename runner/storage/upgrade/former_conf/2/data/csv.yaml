defaults:
- _photos
- _self_
_target_: runner.components.label_table
images: null
file_column: null
label_column: null
split_column: null
group_column: null
labels: null
