# data.root is a table of file names and labels, or the folder that holds it.
defaults: [_photos, _self_]
_target_: runner.components.label_table
images: null        # the folder of the images; null searches beside the table
file_column: null   # null finds the columns by their usual names
label_column: null
split_column: null
