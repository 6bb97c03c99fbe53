# data.root is a table of file names and labels, or the folder that holds it.
defaults: [_photos, _self_]
_target_: runner.components.label_table
images: null        # the folder of the images; null searches beside the table
file_column: null   # null finds the columns by their usual names
label_column: null  # or several columns of 0 and 1, with commas
split_column: null
labels: null        # single or multi: whether an image has one label or any number; null tells from the table
